apiVersion: v2
name: unmoor
description: Gives a Kubernetes node's volumes back before the node shuts down or breaks
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [csi, shutdown, storage, systemd]
