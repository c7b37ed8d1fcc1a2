#!/bin/sh
# Longhorn leaves some programs to their images' entry points. Their arguments tell them apart.
case $* in
*--kubelet-registration-path*) exec csi-node-driver-registrar "$@" ;;
*--leader-election*) exec csi-attacher "$@" ;;
instance-manager*) exec tini -- "$@" ;;
*) exec "$@" ;;
esac
