# Octavo on port 8000, Prometheus on 9090 and Grafana on 3000, for this machine only.
name: octavo

services:
  octavo:
    image: octavo:${BACKEND:-cpu}
    pull_policy: build  # the image is not published
    build:
      context: ../..
      dockerfile: Dockerfile.${BACKEND:-cpu}
    environment:
      OCTAVO_BACKEND: ${BACKEND:-cpu}
      OCTAVO_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      OCTAVO_API_KEY:  # these two are passed on if they are set
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 95s  # the drain, and then the engine's shutdown
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Anyone may look and nobody can log in, so there is no password to forget to change.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/octavo.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/octavo.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/octavo.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/octavo.json:ro
    restart: unless-stopped

volumes:
  cache:
  metrics:
