apiVersion: 1
providers:
  - name: batchscope
    type: file
    options: {path: /etc/grafana/dashboards}
