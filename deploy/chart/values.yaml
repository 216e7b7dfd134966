# Add one of values-cpu.yaml, values-openvino.yaml and values-hpu.yaml.

# Octavo's settings, spelled as in its YAML file. They go into a ConfigMap.
config:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  # A list under `models` takes the place of `model`.
  drain_timeout: 25
  log_format: json
# A Jinja template in place of the model's: --set-file chatTemplate=FILE.
chatTemplate: ""

# For each, name a Secret of yours, or give a value for the chart to keep in a Secret.
apiKey:
  existingSecret: ""
  key: api-key
  value: ""
hubToken:
  existingSecret: ""
  key: hub-token
  value: ""

image:
  repository: octavo
  tag: cpu
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

replicas: 1
# Start each new pod before an old one stops. That takes room for one more pod.
surge: true
# For download, conversion, loading and warm-up: Octavo's start_timeout, and the startup probe's.
# A start that makes no progress ends sooner, after config.start_stall_timeout.
startupSeconds: 21600
# A stopping pod still serves for this long, while load balancers take it out.
preStopSeconds: 10

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Requests default to these limits. Octavo sizes its threads and KV cache by them.
resources:
  limits:
    cpu: 4
    memory: 8Gi
# The size of /dev/shm, which counts against the memory limit.
sharedMemory: ""

# Downloaded and converted models, and compiled kernels. Without a claim, each pod has its own.
cache:
  persistent: false  # make a claim, which outlives the release
  existingClaim: ""
  # The claim's mode, whoever made it. ReadWriteOnce keeps all pods on one node.
  accessMode: ReadWriteOnce
  size: 50Gi
  storageClass: ""

service:
  type: ClusterIP
  port: 8000
  annotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# These go into the pod as they are.
env: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
runtimeClassName: ""

# Gaudi: run `octavo calibrate` as a Job, in place of the servers. It writes to /cache/calibration.
calibration:
  enabled: false
  data: ""  # --set-file calibration.data=FILE
  # The cards that measure, if the unquantized model needs more than those that serve it.
  cards: 0
  resources: {}  # the Job's, where they differ from the servers'

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}

# Needs KEDA. `replicas` is then the least number.
autoscaling:
  enabled: false
  prometheusUrl: ""
  maxReplicas: 4
  waitingPerReplica: 4
  # A queue that has just emptied does not show that a replica is spare.
  scaleDownSeconds: 600

# Needs the Gateway API Inference Extension, and the Service of an endpoint picker.
inferencePool:
  enabled: false
  endpointPicker:
    name: ""
    port: 9002
    failureMode: FailOpen
