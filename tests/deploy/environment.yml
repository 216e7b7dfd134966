# promtool is not in conda-forge's prometheus. Debian has it.
channels: [conda-forge]
dependencies:
  - docker-compose=5.5.1
  - etcd=3.4.16
  - kubernetes-helm=4.2.0
  - kubernetes-server=1.34.3
  - prometheus=2.34.0
