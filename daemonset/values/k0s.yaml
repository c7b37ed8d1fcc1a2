# k0s. Not tested on k0s.
config:
  kubeletDir: /var/lib/k0s/kubelet
  runtimeSocket: /run/k0s/containerd.sock
