{{- $metadata := include "octavo.metadata" . | fromYaml }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- merge (deepCopy $metadata) (pick .Values.serviceMonitor "labels") | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "octavo.labels" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- merge (deepCopy $metadata) (pick .Values.alerts "labels") | toYaml | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="octavo"` (include "octavo.series" .) | fromYaml | toYaml | nindent 2 }}
{{- end }}
