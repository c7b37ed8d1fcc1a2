{{- include "unmoor.fillValues" . -}}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: unmoor
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "unmoor.labels" . | fromYaml | merge (dict) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: unmoor
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.podMonitor.interval | quote }}
      # The alert rules rely on both labels.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        - action: replace
          replacement: unmoor
          targetLabel: job
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: unmoor
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "unmoor.labels" . | fromYaml | merge (dict) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
