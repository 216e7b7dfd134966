# One replica on each socket of a node with 2 x 32 cores and 2 threads a core. Add it after
# values-cpu.yaml or values-openvino.yaml. The node's kubelet does the pinning: see docs/replicas.md.
replicas: 2
surge: false  # there is no third socket

# Whole CPUs, to be pinned. More than half of a socket's 64, so that two pods cannot share one.
resources:
  limits:
    cpu: 60
    memory: 64Gi

# Weights are mapped from the cache. A shared file would be in the memory of one socket only.
cache:
  persistent: false

nodeSelector:
  octavo/pinned: "true"
