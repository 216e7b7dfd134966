image:
  tag: openvino
config:
  backend: openvino
resources:
  limits:
    memory: 12Gi  # conversion holds the unquantized model in memory
