# promtool test rules configs/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 10s
tests:
  - interval: 10s
    input_series:
      - {series: 'up{job="batchscope", instance="gone"}', values: 0x30}
      - {series: 'batchscope_engine_up{job="batchscope", instance="stuck"}', values: 0x30}
      - {series: 'batchscope_engine_up{job="batchscope", instance="restarted"}', values: 1x27 0 0 0}
      - {series: 'batchscope_num_requests_waiting{instance="flooded"}', values: 0+5x30}
      - {series: 'batchscope_num_requests_waiting{instance="steady"}', values: 50x30}
      - {series: 'batchscope_kv_cache_usage_ratio{instance="full"}', values: 0.97x30}
      - {series: 'batchscope_kv_cache_usage_ratio{instance="roomy"}', values: 0.6x30}
      - {series: 'batchscope_num_preemptions_total{instance="thrashing"}', values: 0+10x30}
      - {series: 'batchscope_time_to_first_token_seconds_bucket{instance="late", le="1.0"}', values: 0+8x30}
      - {series: 'batchscope_time_to_first_token_seconds_count{instance="late"}', values: 0+10x30}
      - {series: 'batchscope_time_to_first_token_seconds_bucket{instance="prompt", le="1.0"}', values: 0+19x30}
      - {series: 'batchscope_time_to_first_token_seconds_count{instance="prompt"}', values: 0+20x30}
      - {series: 'batchscope_time_to_first_token_seconds_bucket{instance="idle", le="1.0"}', values: 5x30}
      - {series: 'batchscope_time_to_first_token_seconds_count{instance="idle"}', values: 50x30}
      - {series: 'batchscope_inter_token_latency_seconds_bucket{instance="halting", le="0.1"}', values: 0+50x30}
      - {series: 'batchscope_inter_token_latency_seconds_count{instance="halting"}', values: 0+100x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="EngineDown", instance="gone"}', value: 1}
          - {labels: '{alertname="EngineDown", instance="stuck"}', value: 1}
          - {labels: '{alertname="QueueGrowing", instance="flooded"}', value: 1}
          - {labels: '{alertname="KvPressure", instance="full"}', value: 1}
          - {labels: '{alertname="KvPressure", instance="thrashing"}', value: 1}
          - {labels: '{alertname="LatencyTargetMissed", instance="late"}', value: 1}
          - {labels: '{alertname="LatencyTargetMissed", instance="halting"}', value: 1}
