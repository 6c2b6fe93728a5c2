#!/usr/bin/env bash
# Build the Dockerfile with no registry, into build/image.tar as lab.invalid/devplugin:e2e.
#
# mmdebstrap makes a stand-in for the base image, once, and it takes that image's name in buildah's
# store. The host's Debian mirrors, pip index, proxies and CA certificates are mounted while the
# steps run, and are no part of the image.
#
# Needs root on Debian 12, with the packages in packages.txt and current apt lists.
set -euo pipefail
cd "$(dirname "$0")/../.."

image=lab.invalid/devplugin:e2e
base=$(awk '$1 == "FROM" { print $2; exit }' Dockerfile)
suite=${base##*:}
suite=${suite%-slim}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/devplugin
rootfs=$cache/debian-$suite-$(dpkg --print-architecture).tar

fail() { echo "$0: $*" >&2; exit 1; }

for tool in buildah mmdebstrap; do
    command -v $tool >/dev/null || fail "no $tool; install the packages in tests/e2e/packages.txt"
done
mkdir -p "$cache" build
exec 9>"$cache/image.lock"
flock 9
host=$(mktemp -d)
trap 'rm -rf "$host"' EXIT
mkdir -m 755 "$host/sources" "$host/trust"

cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$host/trust/ca.crt"
# shellcheck disable=SC2016  # apt expands these
apt-get indextargets --format 'deb $(REPO_URI) $(CODENAME) main' 'Origin: Debian' |
    grep -E " $suite(-updates|-security)? " | sort -u >"$host/sources/host.list" ||
    fail "apt knows no mirror of Debian $suite; run apt-get update on a host of that release"
{
    apt-config dump | grep -iE '^Acquire::(Check-|Retries|https?::Proxy)' || true
    echo 'Acquire::https::CAInfo "/mnt/ca.crt";'
} >"$host/apt.conf"
# Only the way to the index: pip's other settings may name files that the build cannot see.
{
    printf '[global]\ncert = /mnt/ca.crt\n'
    { python3 -m pip config list 2>/dev/null || true; } |
        sed -nE "s/^(global|:env:)\.(index-url|proxy|trusted-host)='(.*)'$/\2 = \3/p" |
        awk '!seen[$1]++'
} >"$host/pip.conf"

if [ ! -f "$rootfs" ]; then
    # shellcheck disable=SC2016  # mmdebstrap passes the root as $1
    mmdebstrap --quiet --variant=minbase --format=tar \
        --hook-dir=/usr/share/mmdebstrap/hooks/merged-usr \
        --dpkgopt=force-unsafe-io \
        --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-include=/usr/share/doc/*/copyright' \
        --dpkgopt='path-exclude=/usr/share/info/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' \
        --customize-hook='cd "$1/etc" && rm -f hostname resolv.conf apt/sources.list apt/sources.list.d/*' \
        "$suite" "$rootfs.part" "$host/sources/host.list"
    mv "$rootfs.part" "$rootfs"
fi
if ! buildah inspect --type image "$base" >/dev/null 2>&1; then
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$rootfs" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" "$base"
fi

buildah build --layers --pull-never --isolation chroot --network host --format docker \
    --volume "$host/trust:/mnt:ro" \
    --volume "$host/sources:/etc/apt/sources.list.d:ro" \
    --volume "$host/apt.conf:/etc/apt/apt.conf:ro" \
    --volume "$host/pip.conf:/etc/pip.conf:ro" \
    --tag $image .

rm -f build/image.tar.part
buildah push --quiet $image "docker-archive:build/image.tar.part:$image"
mv build/image.tar.part build/image.tar
du -h build/image.tar
