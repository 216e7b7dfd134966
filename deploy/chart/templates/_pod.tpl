{{/* What the servers and the calibration Job share. It ends inside the one container. */}}
{{- define "octavo.pod" -}}
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $field := list "nodeSelector" "tolerations" "topologySpreadConstraints" "runtimeClassName" }}
{{- with get $.Values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- $affinity := deepCopy .Values.affinity }}
{{- if and (include "octavo.claim" .) (eq .Values.cache.accessMode "ReadWriteOnce") }}
{{- /* On any other node, a pod would wait for the volume for ever. */}}
{{- $selector := dict "matchLabels" (include "octavo.labels" . | fromYaml) }}
{{- $sameNode := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := append (dig "podAffinity" $required list $affinity) $sameNode }}
{{- $affinity = mergeOverwrite $affinity (dict "podAffinity" (dict $required $terms)) }}
{{- end }}
{{- with $affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
volumes:
  - name: config
    configMap:
      name: {{ include "octavo.name" . }}
  - name: cache
    {{- with include "octavo.claim" . }}
    persistentVolumeClaim:
      claimName: {{ quote . }}
    {{- else }}
    emptyDir:
      sizeLimit: {{ quote .Values.cache.size }}
    {{- end }}
  - name: tmp
    emptyDir: {}
  {{- with .Values.sharedMemory }}
  - name: shared-memory
    emptyDir:
      medium: Memory
      sizeLimit: {{ quote . }}
  {{- end }}
  {{- with .Values.volumes }}{{ toYaml . | nindent 2 }}{{ end }}
containers:
  - name: octavo
    image: {{ print .Values.image.repository ":" .Values.image.tag | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext: {{- toYaml .Values.securityContext | nindent 6 }}
    resources: {{- toYaml .Values.resources | nindent 6 }}
    env:
      - name: OCTAVO_CONFIG
        value: /etc/octavo/octavo.yaml
      {{- range $variable, $secret := dict "OCTAVO_API_KEY" .Values.apiKey "HF_TOKEN" .Values.hubToken }}
      {{- if or $secret.value $secret.existingSecret }}
      - name: {{ $variable }}
        valueFrom:
          secretKeyRef:
            name: {{ $secret.existingSecret | default (include "octavo.name" $) | quote }}
            key: {{ quote $secret.key }}
      {{- end }}
      {{- end }}
      {{- with .Values.env }}{{ toYaml . | nindent 6 }}{{ end }}
    volumeMounts:
      - {name: config, mountPath: /etc/octavo, readOnly: true}
      - {name: cache, mountPath: /cache}
      - {name: tmp, mountPath: /tmp}
      {{- if .Values.sharedMemory }}
      - {name: shared-memory, mountPath: /dev/shm}
      {{- end }}
      {{- with .Values.volumeMounts }}{{ toYaml . | nindent 6 }}{{ end }}
{{- end }}
