# Start it from the folder that `meshtrace stack` writes.
name: meshtrace

services:
  queue-owner: # The Collector's image runs as this user, and a new volume belongs to root.
    image: busybox:1.37.0
    command: [chown, "10001:10001", /queue]
    volumes: [queue:/queue]

  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/meshtrace/collector.yaml]
    environment:
      MESHTRACE_OTLP_GRPC: 0.0.0.0:4317
      MESHTRACE_OTLP_HTTP: 0.0.0.0:4318
      MESHTRACE_OWN_METRICS_HOST: 0.0.0.0
      MESHTRACE_PROMETHEUS: http://prometheus:9090
      MESHTRACE_TRACE_STORE: jaeger:4317
      MESHTRACE_KEEP_PERCENT: ${MESHTRACE_KEEP_PERCENT:-10}
      MESHTRACE_SLOW: ${MESHTRACE_SLOW:-10s}
    volumes: [./:/etc/meshtrace:ro, queue:/var/lib/otelcol]
    ports: [127.0.0.1:4317:4317, 127.0.0.1:4318:4318]
    mem_limit: 1g
    restart: unless-stopped
    depends_on:
      queue-owner:
        condition: service_completed_successfully

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/meshtrace/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-remote-write-receiver
      - --enable-feature=exemplar-storage
      - --web.user-assets=/etc/meshtrace/pages # The runbook, to which alerts link.
    volumes: [./:/etc/meshtrace:ro, prometheus:/prometheus]
    ports: [127.0.0.1:9090:9090]
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command: [--config.file=/etc/meshtrace/alertmanager.yaml, --storage.path=/alertmanager]
    volumes: [./:/etc/meshtrace:ro]
    ports: [127.0.0.1:9093:9093]
    restart: unless-stopped

  jaeger: # Keeps the latest traces in memory.
    image: jaegertracing/all-in-one:1.75.0
    command: [--memory.max-traces=50000, --collector.otlp.grpc.host-port=0.0.0.0:4317]
    ports: [127.0.0.1:16686:16686]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true" # To view. To edit, sign in as admin.
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/meshtrace/dashboards/what-is-slow.json
      PROMETHEUS_URL: http://prometheus:9090
      JAEGER_URL: http://jaeger:16686
    volumes:
      - ../dashboards/provisioning:/etc/grafana/provisioning:ro
      - ../dashboards/json:/etc/meshtrace/dashboards:ro
      - grafana:/var/lib/grafana
    ports: [127.0.0.1:3000:3000]
    restart: unless-stopped

  demo:
    profiles: [demo]
    build:
      context: .
      args:
        EXTRAS: "[demo]"
    command: [meshtrace, demo, --repeat]
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
      OTEL_METRIC_EXPORT_INTERVAL: "15000"
    volumes: [models:/var/cache/meshtrace]
    depends_on: [collector]

volumes:
  queue:
  prometheus:
  grafana:
  models:
