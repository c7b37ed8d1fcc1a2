#!/bin/sh
# One monitor, and one OSD on a file. Runs in the servers' root.
set -eu

case $1 in
format)
    rm -rf /lab/ceph
    mkdir -p /lab/ceph/mon /lab/ceph/osd
    cd /lab/ceph
    fsid=$(cat /proc/sys/kernel/random/uuid)
    osd=$(cat /proc/sys/kernel/random/uuid)
    cat > ceph.conf <<END
[global]
fsid = $fsid
mon host = [v2:10.77.0.1:3300,v1:10.77.0.1:6789]
public addr = 10.77.0.1
keyring = /lab/ceph/keyring
admin socket =
log file =
mon cluster log to file = false
mon data = /lab/ceph/mon
mon data avail crit = 0
osd data = /lab/ceph/osd
osd pool default size = 1
osd pool default pg autoscale mode = off
osd crush chooseleaf type = 0
osd memory target = 1G
osd op num shards = 1
bluestore block size = 4G
END
    key() {
        name=$1
        shift
        ceph-authtool keyring --gen-key --name "$name" "$@"
    }
    key mon. --create-keyring --cap mon 'allow *'
    key client.admin --cap mon 'allow *' --cap osd 'allow *' --cap mgr 'allow *'
    key osd.0 --cap mon 'allow profile osd' --cap osd 'allow *' --cap mgr 'allow profile osd'
    ceph-authtool keyring --name client.admin --print-key > admin.key
    monmaptool --create --fsid "$fsid" --addv a '[v2:10.77.0.1:3300,v1:10.77.0.1:6789]' monmap
    ceph-mon --mkfs --id a --monmap monmap --keyring keyring
    ceph-osd --mkfs --id 0 --osd-uuid "$osd" --no-mon-config
    ;;
monitor) exec ceph-mon --id a --foreground ;;
enrol) ceph osd new "$(cat /lab/ceph/osd/fsid)" 0 ;;
osd) exec ceph-osd --id 0 --foreground ;;
pool)
    ceph osd pool create rbd 1 1
    rbd pool init rbd
    ;;
esac
