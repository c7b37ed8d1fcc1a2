#!/bin/sh
# enter.sh ROOT DIRECTORY COMMAND...: becomes COMMAND in the servers' root, with DIRECTORY at /lab,
# these scripts at /opt, and a limit on its memory. The mounts end with it.
set -eu

if [ "$1" != inside ]; then
    exec unshare --mount --propagation private sh "$0" inside "$@"
fi
root=$2
mount --bind "$3" "$root/lab"
mount --bind "$(dirname "$0")" "$root/opt"
mount --bind /dev "$root/dev"
mount --types tmpfs shm "$root/dev/shm"
mount --types proc proc "$root/proc"
# tgtd would raise a limit of the whole machine. It exits if all of /proc is read-only.
mount --bind --read-only "$root/proc/sys" "$root/proc/sys"
shift 3
exec prlimit --data=$((3 << 30)) chroot "$root" env -i LC_ALL=C CEPH_CONF=/lab/ceph/ceph.conf \
    PATH=/usr/lib/postgresql/15/bin:/usr/sbin:/usr/bin:/lab/bin "$@"
