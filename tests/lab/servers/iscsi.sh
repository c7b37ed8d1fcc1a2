#!/bin/sh
# tgt on two portals. A volume has a target while it is attached. Runs in the servers' root.
set -eu

admin() {
    tgtadm --lld iscsi "$@"
}

if [ "$1" = serve ]; then
    exec tgtd --foreground --iscsi portal=10.77.0.1:3260,portal=10.77.0.2:3260
fi
sum=$(printf %s "$2" | cksum)
id=$((${sum%% *} % 60000 + 1))

case $1 in
attach) # HANDLE ADDRESS
    if ! admin --mode target --op show | grep -q "^Target $id:"; then
        admin --mode target --op new --tid $id --targetname "iqn.2026-01.io.unmoor.lab:$2"
        admin --mode logicalunit --op new --tid $id --lun 1 --backing-store "/lab/volumes/$2"
    fi
    admin --mode target --op bind --tid $id --initiator-address "$3"
    ;;
detach) # HANDLE: as an array does, it cuts off whoever is still logged in
    admin --mode target --op delete --force --tid $id
    ;;
esac
