{{- /* What the schema cannot say, or cannot say clearly. */ -}}
{{- $config := .Values.config }}
{{- range $name, $advice := dict
  "api_key" "a ConfigMap is not secret. Set apiKey.existingSecret or apiKey.value"
  "ssl_certfile" "the probes and Prometheus use plain HTTP. End TLS at an ingress or a gateway"
  "ssl_keyfile" "the probes and Prometheus use plain HTTP. End TLS at an ingress or a gateway"
  "host" "the chart sets it"
  "port" "the chart sets it. Set service.port"
  "start_timeout" "the startup probe must match it. Set startupSeconds"
  "cache_dir" "the cache is the volume at /cache. See the values under cache"
}}
{{- if hasKey $config $name }}{{ fail (printf "Remove config.%s: %s." $name $advice) }}{{ end }}
{{- end }}
{{- if not (hasKey $config "drain_timeout") }}{{ fail "The grace period needs config.drain_timeout." }}{{ end }}
{{- $entries := list }}
{{- range $config.models }}{{ if kindIs "map" . }}{{ $entries = append $entries . }}{{ end }}{{ end }}
{{- range append $entries $config }}
{{- if hasKey (default dict .vllm_args) "hf_token" }}
{{- fail "Remove vllm_args.hf_token from config: a ConfigMap is not secret. Set hubToken." }}
{{- end }}
{{- end }}
{{- range $entry := $entries }}
{{- range list "models" "host" "port" "api_key" "allowed_origins" "cache_dir" "memory_budget" "drain_timeout" "start_timeout" "log_format" "log_level" "ssl_certfile" "ssl_keyfile" }}
{{- if hasKey $entry . }}{{ fail (printf "Remove %s from config.models: it is for the whole server." .) }}{{ end }}
{{- end }}
{{- end }}
{{- if gt (len (default list $config.models)) 1 }}
{{- range list "revision" "served_model_name" "chat_template" "draft_model" "quant_config" }}
{{- if get $config . }}{{ fail (printf "Move config.%s to an entry of config.models: it is for one model." .) }}{{ end }}
{{- end }}
{{- if or .Values.chatTemplate .Values.calibration.enabled }}
{{- fail "chatTemplate and calibration are for one model, but config.models has several." }}
{{- end }}
{{- end }}
{{- if and .Values.chatTemplate $config.chat_template }}
{{- fail "Set chatTemplate or config.chat_template, not both." }}
{{- end }}

{{- range $name := list "apiKey" "hubToken" }}
{{- $secret := get $.Values $name }}
{{- if and $secret.value $secret.existingSecret }}
{{- fail (printf "Set %s.value or %s.existingSecret, not both." $name $name) }}
{{- end }}
{{- end }}
{{- if and .Values.apiKey.value .Values.hubToken.value (eq .Values.apiKey.key .Values.hubToken.key) }}
{{- fail "apiKey.key and hubToken.key must differ, since the values share a Secret." }}
{{- end }}

{{- $isGaudi := eq (default "auto" $config.backend) "hpu" }}
{{- $cards := dig "limits" "habana.ai/gaudi" 0 (default dict .Values.resources) | int }}
{{- $needed := default 1 $config.tensor_parallel_size | int }}
{{- if and $isGaudi (ne $cards $needed) }}
{{- fail (printf "config.tensor_parallel_size is %d, but resources.limits has %d of habana.ai/gaudi." $needed $cards) }}
{{- end }}

{{- if .Values.calibration.enabled }}
{{- if not $isGaudi }}{{ fail "calibration is for Gaudi: add values-hpu.yaml." }}{{ end }}
{{- if not .Values.calibration.data }}
{{- fail "calibration needs samples: --set-file calibration.data=FILE." }}
{{- end }}
{{- $splitsExperts := dig "enable_expert_parallel" false (default dict $config.vllm_args) }}
{{- if and (mod (int .Values.calibration.cards) $needed) (not $splitsExperts) }}
{{- fail "calibration.cards must be a multiple of config.tensor_parallel_size." }}
{{- end }}
{{- if not (include "octavo.claim" .) }}
{{- fail "calibration needs a claim to keep its measurements: set cache.persistent or cache.existingClaim." }}
{{- end }}
{{- end }}

{{- if .Values.autoscaling.enabled }}
{{- if not .Values.autoscaling.prometheusUrl }}{{ fail "autoscaling needs autoscaling.prometheusUrl." }}{{ end }}
{{- if or (lt (int .Values.replicas) 1) (gt (int .Values.replicas) (int .Values.autoscaling.maxReplicas)) }}
{{- fail "With autoscaling, replicas must be from 1 to autoscaling.maxReplicas." }}
{{- end }}
{{- end }}

{{- if and .Values.inferencePool.enabled (not .Values.inferencePool.endpointPicker.name) }}
{{- fail "inferencePool needs inferencePool.endpointPicker.name, the picker's Service." }}
{{- end }}
