# k3s. Not tested on k3s.
config:
  kubeletDir: /var/lib/kubelet
  runtimeSocket: /run/k3s/containerd/containerd.sock
