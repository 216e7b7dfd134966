{{- $config := merge (dict "host" "0.0.0.0" "port" (include "octavo.port" . | int)) .Values.config }}
{{- $_ := set $config "start_timeout" (int .Values.startupSeconds) }}
{{- if $config.models }}{{ $_ := unset $config "model" }}{{ end }}
{{- $files := dict }}
{{- with .Values.chatTemplate }}
{{- $_ := set $files "chat-template.jinja" . }}
{{- $_ := set $config "chat_template" "/etc/octavo/chat-template.jinja" }}
{{- end }}
{{- if .Values.calibration.enabled }}
{{- $_ := set $files "calibration-data" .Values.calibration.data }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "octavo.metadata" . | nindent 2 }}
{{- /* As JSON, since a YAML block at the end of a file may lose or gain a line break. */}}
data: {{ set $files "octavo.yaml" (toYaml $config) | toJson }}
