#!/bin/sh
# Builds a worker's root from Debian 13 in the directory $1, for systemd 257. It boots the other
# root's kernel.
set -eu

mmdebstrap --variant=essential \
    --include=systemd,systemd-sysv,dbus,udev,kmod,mount,procps,iproute2,e2fsprogs \
    --include=containerd,runc,dropbear-bin,netbase,passwd \
    --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --customize-hook="sh '$(dirname "$0")/build-root.sh' trim \"\$1\"" \
    trixie "$1"
