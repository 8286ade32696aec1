# `meshtrace proxy` beside each replica of an engine. In the folder that `meshtrace stack --image IMAGE` wrote:
#   docker build --tag IMAGE . && docker push IMAGE
#   kubectl create secret generic meshtrace-monitor --from-literal=token=$(openssl rand -hex 16)
#   kubectl apply --filename kubernetes/proxy.yaml --filename kubernetes/rules.yaml
# Then follow the first lines of sidecar/patch.yaml. This file has Prometheus scrape every such sidecar.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: meshtrace-proxy
  labels:
    release: kube-prometheus-stack
spec:
  selector:
    matchLabels:
      meshtrace/sidecar: "true"
  podMetricsEndpoints:
    - port: meshtrace
      path: /meshtrace/metrics
      authorization:
        credentials: { name: meshtrace-monitor, key: token }
      metricRelabelings:
        # Every sidecar calls 127.0.0.1. With the pod's name there, one hung replica stands out from the others.
        - { sourceLabels: [server_address, pod], regex: '127\.0\.0\.1;(.+)', targetLabel: server_address }
