global:
  scrape_interval: 2s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: batchscope
    static_configs:
      - targets: ["batchscope:8000"]
    # With --api-key, write the key to a file named api-key in this directory, and uncomment:
    # authorization: {credentials_file: api-key}
