image:
  tag: cpu
config:
  backend: cpu
