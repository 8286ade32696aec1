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
          datasourceUid: meshtrace-traces

  - name: Jaeger
    uid: meshtrace-traces
    type: jaeger
    access: proxy
    url: $JAEGER_URL
