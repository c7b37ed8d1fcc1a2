#!/usr/bin/env bash
# Renders the chart's defaults into the plain manifests. Usage: daemonset/render.sh [DIRECTORY]
set -euo pipefail

here=$(dirname "$0")
out=${1:-$here/manifests}

if [ $# = 0 ]; then
  {
    echo "# Copied from values.yaml by daemonset/render.sh. Do not edit."
    grep -v -e '^ *#' -e '^$' "$here/chart/values.yaml"
  } >"$here/chart/files/defaults.yaml"
fi

for name in policies rbac daemonset; do
  rendered=$("${HELM:-helm}" template unmoor "$here/chart" --namespace unmoor \
    --kube-version 1.34.0 --show-only "templates/$name.yaml")
  {
    echo "# Rendered from the chart by daemonset/render.sh. Do not edit."
    # Helm's releases differ in their blank lines.
    grep -v -e '^# Source: ' -e '^$' <<<"$rendered"
  } >"$out/$name.yaml"
done
