image:
  tag: hpu
config:
  backend: hpu
  tensor_parallel_size: 1
  # Set max_model_len too: the warm-up compiles for all of it.

# For one card and up to about 30B parameters. Multiply them, and tensor_parallel_size.
resources:
  limits:
    habana.ai/gaudi: 1
    cpu: 16
    memory: 96Gi  # the unquantized weights pass through it
    hugepages-2Mi: 4Gi
sharedMemory: 8Gi

surge: false  # there is seldom a spare card

cache:
  persistent: true
  size: 200Gi

# Intel's base image runs as root and writes to its own files, and its runtime asks for SYS_NICE.
podSecurityContext:
  runAsNonRoot: false
  runAsUser: 0
  runAsGroup: 0
securityContext:
  readOnlyRootFilesystem: false
  capabilities:
    add: [SYS_NICE]
