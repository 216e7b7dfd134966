{{- if .Values.inferencePool.enabled }}
{{- $picker := .Values.inferencePool.endpointPicker }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "octavo.serverLabels" . | nindent 6 }}
  targetPorts:
    - number: {{ include "octavo.port" . }}
  endpointPickerRef:
    name: {{ quote $picker.name }}
    port:
      number: {{ int $picker.port }}
    failureMode: {{ $picker.failureMode }}
{{- end }}
