#!/usr/bin/env bash
# All that `make guest` runs: tests/guest/run.sh PYTHON [PYTEST_ARGUMENT...]
#
# Two guests, cabled to each other and to nothing else, share the cases and meet for the matrix.
# The second then powers off, so that the first has the machine for the cases that are timed.
set -euo pipefail
python=$1
shift

first=(
    tests/guest/doctor_cases.py
    tests/guest/probe_cases.py::TestWithTheOtherGuest
    tests/guest/soft_roce.py  # last, since it removes a NIC
)
second=(tests/guest/probe_cases.py)

scratch=$(mktemp -d)
cleanup() {
    for job in $(jobs -p); do kill -- "-$job" 2>/dev/null || true; done
    wait
    rm -rf "$scratch"
}
trap cleanup EXIT
"$python" -m compileall -q devplugin tests/support
"$python" -m tests.guest.standin_gpus "$scratch"  # a compiler would take minutes in a guest

guest() {
    GUEST_TIMEOUT=900 GUEST_ID=$1 GUEST_LINK=$2:$scratch/cable tests/guest/boot.sh \
        env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 GUEST_ID="$1" STANDIN_DRIVER_ROOT="$scratch/driver" \
        "$python" -m pytest -sv --color=no --noconftest "${@:3}"
}

set -m  # a process group for each guest, so that cleanup reaches its QEMU
guest 2 listen "${second[@]}" "$@" >"$scratch/second.log" 2>&1 &
listener=$!
until [ -S "$scratch/cable.1" ]; do
    kill -0 $listener 2>/dev/null || { cat "$scratch/second.log" >&2; exit 1; }
    sleep 0.1
done
guest 1 connect "${first[@]}" "$@" &
set +m

status=0
wait $! || status=$?
wait $listener || status=$?
echo "The second guest:"
cat "$scratch/second.log"
exit $status
