# Grafana fills in $NAME from its environment.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: meshtrace-prometheus # The alert rules name it.
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    isDefault: true
    jsonData:
      timeInterval: 60s # OTLP's default export interval.
      exemplarTraceIdDestinations:
        - name: trace_id
          # A plain URL: an internal link sends TraceQL, which Jaeger does not answer, and needs Explore.
          url: http://127.0.0.1:16686/trace/$${__value.raw}
          urlDisplayLabel: Open the trace

  - name: Jaeger
    uid: meshtrace-traces
    type: jaeger
    access: proxy
    url: $JAEGER_URL
