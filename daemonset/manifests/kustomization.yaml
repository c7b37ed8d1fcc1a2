# Set the image with `kustomize edit set image localhost/unmoor=REPOSITORY:TAG`.
#
# Do not set `namespace` or `namePrefix`: the admission policies name the service account, and
# would stop applying to it. For another namespace, render the chart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - policies.yaml
  - rbac.yaml
  - daemonset.yaml
