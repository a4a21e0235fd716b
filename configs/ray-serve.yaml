# RAY_USAGE_STATS_ENABLED=0 serve run configs/ray-serve.yaml
http_options:
  host: &host 127.0.0.1  # any other address needs api_key or allow_unauthenticated below
  port: 8000
  keep_alive_timeout_s: 120

logging_config:
  enable_access_log: false

applications:
  - name: batchscope
    import_path: batchscope.ray_serve:build
    args:
      min_replicas: 2
      max_replicas: 2  # more than min_replicas turns autoscaling on
      # Any setting of `batchscope serve`:
      host: *host
      device: cpu  # cuda gives each replica a GPU
      threads: 1  # each replica's share of cores
      max_batch_size: 64
