#!/bin/sh
# Builds a Debian root in the directory $1, with the programs that Longhorn's containers call.
set -eu

mmdebstrap --variant=essential \
    --include=mount,e2fsprogs,tini,netcat-openbsd,sg3-utils \
    --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --customize-hook="mkdir -p \"\$1/lib/modules\"" \
    bookworm "$1"
