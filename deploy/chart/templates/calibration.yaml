{{- if .Values.calibration.enabled }}
{{- $metadata := include "octavo.metadata" . | fromYaml }}
{{- $serving := default 1 .Values.config.tensor_parallel_size | int }}
{{- $cards := default $serving .Values.calibration.cards | int }}
{{- $values := deepCopy .Values }}
{{- $limits := dict "limits" (dict "habana.ai/gaudi" $cards) }}
{{- $_ := mergeOverwrite $values.resources .Values.calibration.resources $limits }}
{{- with $values.resources.requests }}{{ $_ := unset . "habana.ai/gaudi" }}{{ end }}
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
      {{- include "octavo.pod" (dict "Values" $values "Release" .Release) | nindent 6 }}
          args:
            - calibrate
            - --data=/etc/octavo/calibration-data
            - --output=/cache/calibration
            - --tensor-parallel-size={{ $cards }}
            - --unify-to={{ $serving }}
{{- end }}
