groups:
  - name: batchscope
    rules:
      - alert: EngineDown
        expr: up{job="batchscope"} == 0 or batchscope_engine_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or its engine does not restart."
      - alert: QueueGrowing
        expr: deriv(batchscope_num_requests_waiting[2m]) > 0.05 and batchscope_num_requests_waiting > 8
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Requests reach {{ $labels.instance }} faster than it serves them."
      - alert: KvPressure
        expr: avg_over_time(batchscope_kv_cache_usage_ratio[1m]) > 0.9 or rate(batchscope_num_preemptions_total[1m]) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.instance }} is full, so work waits or is done twice."
      # Put your own targets in `le`, in seconds. It must be the edge of a bucket: 1, 1.5, 2, 3, 5
      # or 7 times a power of ten, with at least one decimal.
      - alert: LatencyTargetMissed
        expr: >
          rate(batchscope_time_to_first_token_seconds_bucket{le="1.0"}[2m])
          / ignoring (le) rate(batchscope_time_to_first_token_seconds_count[2m]) < 0.9
        for: 2m
        labels: {severity: warning, target: first token}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of first tokens from {{ $labels.instance }} come in time."
      - alert: LatencyTargetMissed
        expr: >
          rate(batchscope_inter_token_latency_seconds_bucket{le="0.1"}[2m])
          / ignoring (le) rate(batchscope_inter_token_latency_seconds_count[2m]) < 0.9
        for: 2m
        labels: {severity: warning, target: later tokens}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of later tokens from {{ $labels.instance }} come in time."
