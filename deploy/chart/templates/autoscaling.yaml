{{- if and .Values.autoscaling.enabled (not .Values.calibration.enabled) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "octavo.name" . }}
  minReplicaCount: {{ int .Values.replicas }}
  maxReplicaCount: {{ int .Values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int .Values.autoscaling.scaleDownSeconds }}
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote .Values.autoscaling.prometheusUrl }}
        query: {{ printf "sum(vllm:num_requests_waiting{%s})" (include "octavo.series" .) | quote }}
        threshold: {{ toJson .Values.autoscaling.waitingPerReplica | quote }}
        ignoreNullValues: "false"  # no data is an error, and not an empty queue
{{- end }}
