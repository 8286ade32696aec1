# Start Prometheus with --web.enable-remote-write-receiver --enable-feature=exemplar-storage --web.user-assets=pages.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yaml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: collector
    static_configs:
      - targets: [collector:8888]

  # Apps with a prometheus_port, monitors and proxies. Use one route for an app, or its requests count twice.
  - job_name: meshtrace
    # authorization: {credentials_file: FILE}
    file_sd_configs:
      - files: [targets.yaml]
