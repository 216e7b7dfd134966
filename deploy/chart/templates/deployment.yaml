{{- /* After the drain, Octavo gives its engine 60 s to shut down, and needs a few of its own. */ -}}
{{- $exitSeconds := 70 -}}
{{- $startupPeriod := 5 -}}
{{- /* Octavo gives up first, and says why. */ -}}
{{- $probeSeconds := add .Values.startupSeconds 60 -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  {{- if .Values.calibration.enabled }}
  replicas: 0  # the Job needs their cards
  {{- else if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}  # with time to pull the image
  strategy:
    rollingUpdate:
      maxSurge: {{ ternary 1 0 .Values.surge }}
      maxUnavailable: {{ ternary 0 1 .Values.surge }}
  selector:
    matchLabels: {{- include "octavo.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "octavo.serverLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- /* Octavo reads its settings once, so a change must replace the pods. */}}
        checksum/settings: {{ pick .Values "config" "startupSeconds" "chatTemplate" "apiKey" "hubToken" | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds (ceil .Values.config.drain_timeout) $exitSeconds }}
      {{- include "octavo.pod" . | nindent 6 }}
          args: [serve]
          ports:
            - {name: http, containerPort: {{ include "octavo.port" . }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: {{ $startupPeriod }}
            timeoutSeconds: 3
            failureThreshold: {{ divf $probeSeconds $startupPeriod | ceil | int }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          {{- /* Not /health: Octavo replaces a failed worker by itself. */}}
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int . }}}
          {{- end }}
