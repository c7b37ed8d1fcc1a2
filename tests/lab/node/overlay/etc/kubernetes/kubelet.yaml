# Whatever times a shutdown, a status report or an unmount keeps its default.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication:
  x509:
    clientCAFile: /etc/kubernetes/ca.crt
  webhook:
    enabled: false
authorization:
  mode: AlwaysAllow
# Making an RSA key under emulation is slow.
tlsCertFile: /etc/kubernetes/kubelet.crt
tlsPrivateKeyFile: /etc/kubernetes/kubelet.key
makeIPTablesUtilChains: false
resolvConf: ""
