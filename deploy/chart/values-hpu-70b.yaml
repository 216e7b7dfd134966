# Add to values-hpu.yaml: a 70B model in FP8 on one card, calibrated in bf16 on two.
# Its weights are 132 GiB in bf16 and 66 GiB in FP8. A Gaudi 2 has 96 GB, and a Gaudi 3 has 128 GB.
config:
  model: meta-llama/Llama-3.3-70B-Instruct
  max_model_len: 8192

resources:
  limits:
    memory: 256Gi  # the bf16 weights are loaded here, and quantized on their way to the card

calibration:
  cards: 2
  resources:
    limits:
      cpu: 32
      hugepages-2Mi: 8Gi

cache:
  size: 300Gi
