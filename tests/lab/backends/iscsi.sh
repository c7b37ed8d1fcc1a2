#!/bin/sh
# iscsi.sh prepare | stage HANDLE STAGING | unstage HANDLE STAGING
# ext4 on LUKS on multipath on two iSCSI sessions. The map queues while it has no path.
set -eu

if [ "$1" = prepare ]; then
    modprobe -a iscsi_tcp dm-multipath dm-service-time dm-crypt xts
    mkdir -p /run/udev/rules.d /run/lock/iscsi /etc/iscsi
    cp /usr/lib/lab/rules.d/* /run/udev/rules.d
    udevadm control --reload
    echo "InitiatorName=iqn.2026-01.io.unmoor.lab:$(uname -n)" > /etc/iscsi/initiatorname.iscsi
    cat > /etc/multipath.conf <<END
defaults {
    find_multipaths no
    no_path_retry queue
}
blacklist {
    protocol ".*"
}
blacklist_exceptions {
    protocol "scsi:iscsi"
    property "(SCSI_IDENT_|ID_WWN|ID_SERIAL)"
}
END
    exec systemctl start iscsid multipathd
fi
volume=$2 point=$3/$2 details=$3/iscsi.json target=iqn.2026-01.io.unmoor.lab:$2
portals='10.77.0.1 10.77.0.2'

# These wait for udev on a semaphore of the node's.
with_udev() {
    nsenter --target 1 --ipc "$@"
}

paths() {
    for session in /sys/class/iscsi_session/*; do
        if [ -e "$session" ] && read -r name < "$session/targetname" && [ "$name" = "$target" ]; then
            for disk in "$session"/device/target*/*/block/*; do
                if [ -e "$disk" ]; then echo "${disk##*/}"; fi
            done
        fi
    done
}

# The multipath map, once for each path that it has.
maps() {
    for disk in $(paths); do
        cat "/sys/block/$disk"/holders/*/dm/name 2>/dev/null || true
    done
}

if [ "$1" = stage ]; then
    mountpoint -q "$point" && exit
    printf '{"target":"%s"}' "$target" > "$details"
    if [ "$(maps | wc -l)" != 2 ]; then
        for portal in $portals; do
            iscsiadm --mode node --targetname "$target" --portal "$portal" --op new
            # 15 is "logged in already".
            iscsiadm --mode node --targetname "$target" --portal "$portal" --login || {
                [ $? = 15 ] && iscsiadm --mode node --targetname "$target" --portal "$portal" --rescan
            }
        done
        tries=0
        until [ "$(maps | wc -l)" = 2 ]; do
            [ $((tries += 1)) -lt 60 ] || { echo "$target has no map with two paths" >&2; exit 1; }
            sleep 1
        done
    fi
    if ! [ -e "/dev/mapper/$volume" ]; then
        printf lab | with_udev cryptsetup open --key-file - "/dev/mapper/$(maps | head -n 1)" "$volume"
    fi
    mkdir -p "$point"
    exec mount -t ext4 -o _netdev "/dev/mapper/$volume" "$point"
fi

if mountpoint -q "$point"; then umount "$point"; fi
if [ -e "$point" ]; then rmdir "$point"; fi
[ -e "$details" ] || exit 0
if [ -e "/dev/mapper/$volume" ]; then with_udev cryptsetup close "$volume"; fi
for map in $(maps | head -n 1); do with_udev multipath -f "$map"; done
for disk in $(paths); do echo 1 > "/sys/block/$disk/device/delete"; done
# 21 is "there is none".
iscsiadm --mode node --targetname "$target" --logout || [ $? = 21 ]
iscsiadm --mode node --targetname "$target" --op delete || [ $? = 21 ]
rm "$details"
