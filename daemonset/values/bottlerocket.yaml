# Bottlerocket. Not tested on Bottlerocket or under SELinux.
# Its policy denies the system bus to a privileged container's usual type. A containerd that drops
# the label of a privileged container leaves the node unarmed: see docs/install.md.
daemonSet:
  seLinuxOptions:
    type: super_t
config:
  kubeletDir: /var/lib/kubelet
  runtimeSocket: /run/containerd/containerd.sock
