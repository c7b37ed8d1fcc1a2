# kubeadm with containerd. Tested: the lab's nodes have this layout, though kubeadm does not make
# them. For CRI-O, which is not tested, set the socket to /var/run/crio/crio.sock.
config:
  kubeletDir: /var/lib/kubelet
  runtimeSocket: /run/containerd/containerd.sock
