{{/* Starts with a letter and leaves room for suffixes, as the names of Services and Jobs must. */}}
{{- define "octavo.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (hasPrefix "octavo" $name) }}{{ $name = print "octavo-" $name }}{{ end -}}
{{- if gt (len $name) 45 }}{{ trunc 40 $name }}-{{ sha256sum $name | trunc 4 }}{{ else }}{{ $name }}{{ end -}}
{{- end }}

{{- define "octavo.labels" -}}
app.kubernetes.io/name: octavo
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The pods that serve, and not the one that calibrates. */}}
{{- define "octavo.serverLabels" -}}
{{ include "octavo.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "octavo.metadata" -}}
name: {{ include "octavo.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "octavo.labels" . | nindent 2 }}
{{- end }}

{{/* This release's series, as a ServiceMonitor labels them. */}}
{{- define "octavo.series" -}}
job="{{ include "octavo.name" . }}",namespace="{{ .Release.Namespace }}"
{{- end }}

{{- define "octavo.port" -}}8000{{- end }}

{{- define "octavo.claim" -}}
{{- .Values.cache.existingClaim | default (ternary (include "octavo.name" .) "" .Values.cache.persistent) -}}
{{- end }}
