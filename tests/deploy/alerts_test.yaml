# For `promtool test rules`: each alert fires on its trouble, and none on a healthy replica.
rule_files: [../../deploy/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="octavo",instance="down"}', values: 1 0x30}
      - {series: 'up{job="octavo",instance="well"}', values: 0 0 1x30}
      - {series: 'octavo_worker_starts_total{job="octavo",instance="crashed"}', values: 1x10 2x20}
      - {series: 'octavo_worker_starts_total{job="octavo",instance="well"}', values: 0x10 1x20}
      - {series: 'vllm:request_success_total{job="octavo",instance="failing",finished_reason="error"}', values: 0+10x30}
      - {series: 'vllm:request_success_total{job="octavo",instance="failing",finished_reason="stop"}', values: 0+90x30}
      - {series: 'vllm:request_success_total{job="octavo",instance="well",finished_reason="error"}', values: 0+1x30}
      - {series: 'vllm:request_success_total{job="octavo",instance="well",finished_reason="stop"}', values: 0+99x30}
      - {series: 'octavo_rejections_total{job="octavo",instance="full",reason="overloaded"}', values: 0+5x30}
      - {series: 'octavo_rejections_total{job="octavo",instance="well",reason="overloaded"}', values: 0x17 50x12}
      - {series: 'vllm:num_preemptions_total{job="octavo",instance="small"}', values: 0+5x30}
      - {series: 'vllm:num_preemptions_total{job="octavo",instance="well"}', values: 0x17 50x12}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OctavoReplicaDown",instance="down"}', value: 1}
          - {labels: '{alertname="OctavoWorkerRestarted",instance="crashed"}', value: 1}
          - {labels: '{alertname="OctavoRequestsFailing",instance="failing"}', value: 1}
          - {labels: '{alertname="OctavoOverloaded",instance="full"}', value: 1}
          - {labels: '{alertname="OctavoCacheTooSmall",instance="small"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'up{job="another"}', values: 0x30}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OctavoMissing"}', value: 1}
