#!/usr/bin/env bash
# All that `make guest` runs: tests/guest/run.sh PYTHON [PYTEST_ARGUMENT...]
#
# One guest runs the cases. A second, cabled to it and to nothing else, is the other host of the
# first case's matrix, and is gone before anything is timed.
set -euo pipefail
python=$1
shift

# In this order: the last removes a NIC.
cases=(
    tests/guest/probe_cases.py
    tests/guest/soft_roce.py
)

scratch=$(mktemp -d)
cleanup() {
    for job in $(jobs -p); do kill -- "-$job" 2>/dev/null || true; done
    wait 2>/dev/null
    rm -rf "$scratch"
}
trap cleanup EXIT
"$python" -m compileall -q devplugin tests/support
"$python" -m tests.guest.standin_gpus "$scratch"  # a compiler would take minutes in the guest

export GUEST_TIMEOUT=900
set -m  # a process group for each guest, so that cleanup reaches its QEMU
GUEST_ID=2 GUEST_LINK=listen:$scratch/cable tests/guest/boot.sh sh -c 'ip link set net3 down && "$@"' - \
    "$python" -m devplugin probe --tests none --peers 192.168.100.1,192.168.100.2 \
    --wait 600 --seconds 0.2 --min-of-limit 0 >"$scratch/peer.log" 2>&1 &
peer=$!
until [ -S "$scratch/cable.1" ]; do
    kill -0 $peer 2>/dev/null || { cat "$scratch/peer.log" >&2; exit 1; }
    sleep 0.1
done

GUEST_LINK=connect:$scratch/cable tests/guest/boot.sh \
    env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 STANDIN_DRIVER_ROOT="$scratch/driver" \
    "$python" -m pytest -sv --color=no --noconftest "${cases[@]}" "$@" &
status=0
wait $! || status=$?
echo "The second guest said:"
cat "$scratch/peer.log"
exit $status
