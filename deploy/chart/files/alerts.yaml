# Compose loads this file as it is. The chart narrows each job="octavo" to its release.
groups:
  - name: octavo
    rules:
      - alert: OctavoMissing
        expr: absent(up{job="octavo"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus finds no replica.
      - alert: OctavoReplicaDown
        expr: up{job="octavo"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The replica does not answer.
      - alert: OctavoWorkerRestarted
        expr: >-
          octavo_worker_starts_total{job="octavo"} > 1
          and increase(octavo_worker_starts_total{job="octavo"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The worker died or hung, and was replaced. The log has the cause.
      - alert: OctavoRequestsFailing
        expr: >-
          sum without (finished_reason)
          (rate(vllm:request_success_total{job="octavo",finished_reason="error"}[5m]))
          / sum without (finished_reason) (rate(vllm:request_success_total{job="octavo"}[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 5% of accepted requests end in an error.
      - alert: OctavoOverloaded
        expr: rate(octavo_rejections_total{job="octavo",reason="overloaded"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue keeps filling, and requests get a 429. Add replicas.
      - alert: OctavoCacheTooSmall
        expr: rate(vllm:num_preemptions_total{job="octavo"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sequences keep being preempted. Raise kv_cache_size, or lower max_num_seqs.
