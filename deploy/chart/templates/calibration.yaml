{{- if .Values.calibration.enabled }}
{{- $metadata := include "octavo.metadata" . | fromYaml }}
apiVersion: batch/v1
kind: Job
{{- /* A Job cannot be changed, so each revision makes another. */}}
metadata: {{- set $metadata "name" (printf "%s-measure-%d" $metadata.name .Release.Revision) | toYaml | nindent 2 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- merge (dict "app.kubernetes.io/component" "calibration") $metadata.labels .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      {{- include "octavo.pod" . | nindent 6 }}
          args: [calibrate, --data, /etc/octavo/calibration-data, --output, /cache/calibration]
{{- end }}
