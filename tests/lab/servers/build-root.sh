#!/bin/sh
# Builds a Debian root with the storage servers and PostgreSQL in the directory $1. They run in it,
# so this machine gets no package of theirs and starts no service.
set -eu

mmdebstrap --variant=essential \
    --include=ceph-mon,ceph-osd,ceph-common,tgt,postgresql-15,netbase \
    --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --essential-hook="mkdir -p \"\$1/etc/postgresql-common\" \"\$1/lab\"" \
    --essential-hook="echo 'create_main_cluster = false' > \"\$1/etc/postgresql-common/createcluster.conf\"" \
    bookworm "$1"
