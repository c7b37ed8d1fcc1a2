#!/bin/sh
# rbd.sh prepare | stage HANDLE STAGING | unstage HANDLE STAGING
# The order of the steps is ceph-csi's, and so is each refusal.
set -eu

export CEPH_ARGS='--conf /dev/null --mon-host 10.77.0.1:6789 --keyfile /usr/local/lib/lab/ceph.key'
if [ "$1" = prepare ]; then
    exec modprobe rbd
fi
image=$2 point=$3/$2 details=$3/image-meta.json

device() {
    for mapping in /sys/bus/rbd/devices/*; do
        if [ -e "$mapping" ] && read -r name < "$mapping/name" && [ "$name" = "$image" ]; then
            echo "/dev/rbd${mapping##*/}"
        fi
    done
}

if [ "$1" = stage ]; then
    mountpoint -q "$point" && exit
    printf '{"pool":"rbd","image":"%s"}' "$image" > "$details"
    if [ -z "$(device)" ]; then
        status=$(rbd status "$image")
        case $status in *watcher=*)
            echo "rbd image $image is still being used" >&2
            exit 1
            ;;
        esac
        rbd map --options noudev "$image"
    fi
    mkdir -p "$point"
    exec mount -t ext4 -o _netdev "$(device)" "$point"
fi

if mountpoint -q "$point"; then umount "$point"; fi
# On a read-only root it ends here, with the image still mapped.
if [ -e "$point" ]; then rmdir "$point"; fi
[ -e "$details" ] || exit 0
if [ -n "$(device)" ]; then rbd unmap --options noudev "$(device)"; fi
rm "$details"
