# k3s. Not tested on k3s.
# The runtime's socket is left to discovery, since k3s may use Docker or a runtime of the host's.
config:
  kubeletDir: /var/lib/kubelet
