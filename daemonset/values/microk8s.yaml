# MicroK8s. Not tested on MicroK8s.
config:
  kubeletDir: /var/snap/microk8s/common/var/lib/kubelet
  runtimeSocket: /var/snap/microk8s/common/run/containerd.sock
