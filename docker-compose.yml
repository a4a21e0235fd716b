# CPU:  docker compose up
# CUDA: docker compose -f docker-compose.yml -f configs/compose.cuda.yml up
services:
  batchscope:
    build: .
    # No key is needed, because the port is published on loopback alone.
    command: [batchscope, serve, --host, 0.0.0.0, --allow-unauthenticated]
    environment:
      BATCHSCOPE_DEVICE: cpu
      BATCHSCOPE_MODEL: ${BATCHSCOPE_MODEL:-}
      BATCHSCOPE_API_KEY: ${BATCHSCOPE_API_KEY:-}
      BATCHSCOPE_USD_PER_HOUR: ${BATCHSCOPE_USD_PER_HOUR:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    init: true
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      interval: 5s
      timeout: 3s
      start_period: 20m  # the first start downloads the model

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./configs/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 5s

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      # Everyone is a viewer, and there is no admin account to guess a password for.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/batchscope.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./configs/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./configs/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 1m

  locust:
    build: .
    command: [locust, -f, loadtest/locustfile.py, --host, "http://batchscope:8000"]
    environment:
      BATCHSCOPE_API_KEY: ${BATCHSCOPE_API_KEY:-}
    ports: ["127.0.0.1:8089:8089"]
    depends_on:
      batchscope: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8089')"]
      interval: 15s

volumes:
  cache:
  prometheus:
