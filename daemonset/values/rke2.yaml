# RKE2. Not tested on RKE2. Its CIS profile needs the namespace to be labelled as privileged.
config:
  kubeletDir: /var/lib/kubelet
  runtimeSocket: /run/k3s/containerd/containerd.sock
