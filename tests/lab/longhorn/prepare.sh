#!/bin/sh
# What Longhorn asks of a node, and a pod network, for this boot and the next. Runs on a worker.
set -eu

printf '%s\n' iscsi_tcp bridge br_netfilter veth nf_conntrack > /etc/modules-load.d/longhorn.conf
echo net.ipv4.ip_forward=1 > /etc/sysctl.d/longhorn.conf
echo "InitiatorName=iqn.2026-01.io.unmoor.lab:$(uname -n)" > /etc/iscsi/initiatorname.iscsi
systemctl restart systemd-modules-load systemd-sysctl
systemctl enable --now iscsid
sync
