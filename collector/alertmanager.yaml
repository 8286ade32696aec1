# Alerts are shown, and sent nowhere, until a receiver below is given an address.
route:
  receiver: operators
  group_by: [alertname, service_name, agent]
  group_wait: 10s
  group_interval: 30s

inhibit_rules:
  - source_matchers: [alertname="MeshtraceLatencyBurnsFast"]
    target_matchers: [alertname="MeshtraceLatencyBurnsSlowly"]
    equal: [service_name, agent]
  - source_matchers: [alertname="MeshtraceObjectiveBurnsFast"]
    target_matchers: [alertname="MeshtraceObjectiveBurnsSlowly"]
    equal: [service_name, agent, objective]
  - source_matchers: [alertname="MeshtraceEngineHung"]
    target_matchers: [alertname="MeshtraceRequestsStuck", waits_for="model_call"]
    equal: [service_name]

receivers:
  - name: operators
    # webhook_configs: [{url: "http://HOST/alerts"}]
