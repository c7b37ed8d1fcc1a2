#!/bin/sh
# slow.sh prepare | stage HANDLE STAGING | unstage HANDLE STAGING
# A hot-plugged disk whose driver has 20 s of work left after the unmount.
set -eu

[ "$1" != prepare ] || exit 0
point=$3/$2

if [ "$1" = stage ]; then
    mountpoint -q "$point" && exit
    serial=$(grep -l "$2" /sys/block/*/device/vpd_pg80)
    disk=${serial#/sys/block/}
    mkdir -p "$point"
    exec mount -t ext4 "/dev/${disk%%/*}" "$point"
fi

[ -e "$point" ] || exit 0
if mountpoint -q "$point"; then umount "$point"; fi
sleep 20
rmdir "$point"
# For the referee.
bash -c "echo 'unstaged $2 $(uname -n)' > /dev/tcp/10.77.0.1/7000"
