{{- if or .Values.apiKey.value .Values.hubToken.value }}
apiVersion: v1
kind: Secret
metadata: {{- include "octavo.metadata" . | nindent 2 }}
data:
  {{- range list .Values.apiKey .Values.hubToken }}
  {{- if .value }}
  {{ quote .key }}: {{ b64enc .value | quote }}
  {{- end }}
  {{- end }}
{{- end }}
