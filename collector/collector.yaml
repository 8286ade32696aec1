# OTLP in; metrics to Prometheus and sampled traces to Jaeger or Tempo, each through a queue on disk.
# Each ${env:NAME:-default} can be set. To require a token and TLS, add secure.yaml as a second --config.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:MESHTRACE_OTLP_GRPC:-127.0.0.1:4317}
      http:
        endpoint: ${env:MESHTRACE_OTLP_HTTP:-127.0.0.1:4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 768
    spike_limit_mib: 192

  tail_sampling:
    # The verdict is on a request's root span, which may come minutes after the app's first spans. So a trace
    # is kept the moment that a span qualifies, and is given up only after the longest request.
    sampling_strategy: span-ingest
    decision_wait: 15m
    decision_wait_after_root_received: 30s
    num_traces: 50000
    decision_cache:
      sampled_cache_size: 200000
    policies:
      - name: not-accepted
        type: string_attribute
        string_attribute:
          key: meshtrace.outcome
          values: [rejected, error, timeout]
      - name: failed
        type: status_code
        status_code:
          status_codes: [ERROR]
      - name: slow
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - span.end_time - span.start_time >= Duration("${env:MESHTRACE_SLOW:-10s}")
      - name: bound-by-bandwidth
        type: string_attribute
        string_attribute:
          key: meshtrace.bottleneck.domain
          values: [hbm, pcie, nvlink, dram, network]
      - name: actionable # So that every alert about a cause has traces to link to. `make generate` writes the list.
        type: string_attribute
        string_attribute:
          key: meshtrace.bottleneck.cause
          values: [kv_cache_full, event_loop_blocked, prefill_interference, kv_preemption, gpu_throttled, cpu_quota, paging, cpu_contention, gpu_contention, prefix_cache_miss, redundant_calls, retries, weights_not_resident, connection_pool, partial_offload, reload, overload, slow_link, cold_load]
      - name: some-of-the-rest
        type: probabilistic
        probabilistic:
          sampling_percentage: ${env:MESHTRACE_KEEP_PERCENT:-10}

exporters:
  prometheus_remote_write:
    http:
      endpoint: ${env:MESHTRACE_PROMETHEUS:-http://127.0.0.1:9090}/api/v1/write
    disable_scope_info: true # A scrape has no such labels.
    max_batch_request_parallelism: 1 # Prometheus refuses samples that come out of order.
    remote_write_queue:
      enabled: false # It is in memory. Without it, a batch is on disk before the app hears "accepted".
    wal:
      directory: ${env:MESHTRACE_QUEUE:-/var/lib/otelcol}/metrics
      buffer_size: 1
      truncate_frequency: 1s
    retry_on_failure:
      max_elapsed_time: 0s

  otlp_grpc/traces:
    endpoint: ${env:MESHTRACE_TRACE_STORE:-127.0.0.1:14317}
    tls:
      insecure: true
    sending_queue:
      storage: file_storage
      queue_size: 20000
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s

extensions:
  file_storage:
    directory: ${env:MESHTRACE_QUEUE:-/var/lib/otelcol}/traces
    create_directory: true
  health_check:
    endpoint: ${env:MESHTRACE_HEALTH:-127.0.0.1:13133}

service:
  extensions: [file_storage, health_check]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:MESHTRACE_OWN_METRICS_HOST:-127.0.0.1}
                port: ${env:MESHTRACE_OWN_METRICS_PORT:-8888}
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [prometheus_remote_write]
    traces:
      receivers: [otlp]
      processors: [memory_limiter, tail_sampling]
      exporters: [otlp_grpc/traces]
