# OpenShift. Not tested on OpenShift, with CRI-O or under SELinux.
openShift:
  enabled: true
config:
  kubeletDir: /var/lib/kubelet
  runtimeSocket: /var/run/crio/crio.sock
