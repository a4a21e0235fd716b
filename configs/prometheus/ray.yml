# For replicas on Ray Serve: the fleet lists its members, and each is scraped by itself.
global:
  scrape_interval: 2s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: batchscope
    # With api_key, write the key to a file named api-key in this directory, and uncomment both:
    # authorization: {credentials_file: api-key}
    http_sd_configs:
      - url: http://127.0.0.1:8000/replicas
        refresh_interval: 10s
        # authorization: {credentials_file: api-key}
