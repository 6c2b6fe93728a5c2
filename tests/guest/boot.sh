#!/usr/bin/env bash
# Boot Debian's kernel under QEMU (TCG, no outside network) with two NUMA nodes,
# two PCIe switches and four soft-RoCE NICs, and run a command in it as root.
#
#   tests/guest/boot.sh rdma link
#
# The guest sees the host's root read-only, under a throwaway RAM overlay, and
# starts in the caller's directory. Files written to $OUT (/out) come back in
# $GUEST_OUT. The exit status is the command's, or 125 if it never finished.
#
#   NIC  PCI address   NUMA  switch  RDMA  IPv4
#   net0 0000:43:00.0  0     A       rxe0  192.168.100.$GUEST_ID
#   net1 0000:44:00.0  0     A       rxe1  192.168.101.$GUEST_ID
#   net2 0000:83:00.0  1     B       rxe2  192.168.102.$GUEST_ID
#   net3 0000:84:00.0  1     B       rxe3  192.168.103.$GUEST_ID
#
# Settings (environment):
#   GUEST_TIMEOUT  seconds before QEMU is stopped (300)
#   GUEST_OUT      host folder that receives $OUT (default: discarded)
#   GUEST_CACHE    where the kernel is unpacked (devplugin/guest in the user's cache)
#   GUEST_ID       last byte of the addresses, 1-99 (1)
#   GUEST_LINK     listen:PATH or connect:PATH: cable net0 and net1 to a second
#                  guest's, through the Unix sockets PATH.0 and PATH.1; start
#                  the listener first
#   GUEST_QEMU     extra QEMU arguments
#
# Needs Debian 12 on x86-64, with the packages in packages.txt and current apt lists.
set -euo pipefail

[ $# -gt 0 ] || { echo "usage: $0 COMMAND [ARG...]" >&2; exit 2; }
cache=${GUEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/devplugin/guest}
id=${GUEST_ID:-1}
modules="virtio_pci 9pnet_virtio 9p overlay virtio_net crc32_generic ib_uverbs rdma_rxe rdma_ucm ib_umad"

# Unpack (never install) the kernel and busybox, and pack a small initramfs.
prepare() (
    rm -rf "$cache/build" && mkdir -p "$cache/build" && cd "$cache/build"
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
    release=${package#linux-image-}
    [ -n "$release" ] || { echo "boot.sh: apt knows no kernel; run apt-get update"; exit 1; }
    if [ ! -f "../tree/lib/modules/$release/modules.dep" ]; then
        apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package" busybox-static
        for deb in *.deb; do dpkg-deb -x "$deb" ../tree; done
        depmod -b ../tree "$release"
    fi
    mkdir -p rd/{bin,mod,lower,rw,root}
    cp ../tree/bin/busybox rd/bin/
    # shellcheck disable=SC2086
    modprobe -C /dev/null -d ../tree -S "$release" -a --show-depends $modules |
        awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
        while read -r file; do cp "$file" rd/mod/; basename "$file"; done >rd/mod/order
    cat >rd/init <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
set -e
for m in $(cat /mod/order); do insmod "/mod/$m" || echo "skipped $m"; done
p9=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$p9,ro,cache=loose" host /lower
mount -t tmpfs tmpfs /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work overlay /root
mkdir -p /root/out
mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t devtmpfs dev /root/dev
mount -t tmpfs tmpfs /root/run
mount -t 9p -o "$p9" job /root/out
mkdir /root/dev/shm
ln -s /proc/self/fd /root/dev/fd
cp /bin/busybox /root/run/busybox
exec switch_root /root /bin/bash /out/.job
INIT
    chmod +x rd/init
    cp "../tree/boot/vmlinuz-$release" ../vmlinuz
    (cd rd && find . | cpio --quiet -o -H newc) >initrd
    mv initrd ../initrd && cd .. && rm -r build
)
mkdir -p "$cache"
{ flock 9; if [ ! "$cache/initrd" -nt "$0" ]; then prepare >&2; fi; } 9>"$cache/lock"

job=$(mktemp -d "$cache/job.XXXXXX")
trap 'rm -rf "$job"' EXIT
cat >"$job/.job" <<JOB
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run OUT=/out
set -e
stty -F /dev/ttyS1 raw
ip link set lo up
for path in /sys/class/net/eth*; do  # probe order varies, so name them by MAC
    read -r mac <\$path/address
    ip link set \${path##*/} name net\${mac: -1} up
done
for n in 0 1 2 3; do
    ip addr add 192.168.10\$n.$id/24 dev net\$n
    rdma link add rxe\$n type rxe netdev net\$n
done
cd $(printf %q "$PWD")
set +e
$(printf '%q ' "$@") </dev/null >/dev/ttyS1 2>&1
echo \$? >/out/.status
/run/busybox poweroff -f
JOB

# shellcheck disable=SC2054
args=(
    -machine q35 -accel tcg -cpu max -smp 2,sockets=2 -m 2G
    -nodefaults -display none -no-reboot -nic none
    -kernel "$cache/vmlinuz" -initrd "$cache/initrd"
    -append "console=ttyS0 quiet panic=-1 mitigations=off"
    -serial "file:$job/.console" -serial stdio
    -virtfs "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
    -virtfs "local,path=$job,mount_tag=job,security_model=none"
)
for node in 0 1; do
    args+=(
        -object "memory-backend-ram,id=mem$node,size=1G"
        -numa "node,nodeid=$node,cpus=$node,memdev=mem$node"
        -device "pxb-pcie,id=pxb$node,bus=pcie.0,bus_nr=$((64 + 64 * node)),numa_node=$node"
        -device "pcie-root-port,id=rp$node,bus=pxb$node,chassis=$((node + 1)),slot=0"
        -device "x3130-upstream,id=up$node,bus=rp$node"
    )
    for port in 0 1; do
        n=$((2 * node + port))
        case $n:${GUEST_LINK:-} in
            [01]:listen:*) net="stream,server=on,addr.type=unix,addr.path=${GUEST_LINK#*:}.$n" ;;
            [01]:connect:*) net="stream,server=off,addr.type=unix,addr.path=${GUEST_LINK#*:}.$n" ;;
            *) net="hubport,hubid=$n" ;;
        esac
        args+=(
            -device "xio3130-downstream,id=down$n,bus=up$node,chassis=$((node + 1)),slot=$((port + 1))"
            -netdev "$net,id=net$n"
            -device "virtio-net-pci,id=nic$n,bus=down$n,netdev=net$n,romfile=,mac=52:54:00:00:$(printf %02x "$id"):0$n"
        )
    done
done

# shellcheck disable=SC2086
timeout --foreground "${GUEST_TIMEOUT:-300}" qemu-system-x86_64 "${args[@]}" ${GUEST_QEMU:-} \
    </dev/null 2>"$job/.qemu" || true
if [ -n "${GUEST_OUT:-}" ]; then mkdir -p "$GUEST_OUT" && cp -r "$job/." "$GUEST_OUT"; fi
if [ ! -s "$job/.status" ]; then
    echo "boot.sh: the command did not finish; QEMU and console output follow" >&2
    tail -n 40 "$job/.qemu" "$job/.console" >&2 || true
    exit 125
fi
exit "$(cat "$job/.status")"
