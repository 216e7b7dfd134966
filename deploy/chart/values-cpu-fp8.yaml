# The cpu back end with an FP8 KV cache, in place of int8. Use it instead of values-cpu.yaml.
image:
  tag: cpu
config:
  backend: cpu
  kv_cache_dtype: fp8_e4m3
