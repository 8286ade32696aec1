# `meshtrace monitor` on each node that runs an engine. In the folder that `meshtrace stack --image IMAGE` wrote:
#   docker build --tag IMAGE . && docker push IMAGE
#   kubectl create secret generic meshtrace-monitor --from-literal=token=$(openssl rand -hex 16)
#   kubectl label node NODE meshtrace/engine=true
#   kubectl apply --filename kubernetes
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: meshtrace-monitor
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: meshtrace-monitor
  template:
    metadata:
      labels:
        app.kubernetes.io/name: meshtrace-monitor
    spec:
      hostPID: true # To see the engines' processes.
      hostNetwork: true # To see the node's network counters.
      automountServiceAccountToken: false
      runtimeClassName: nvidia # Remove it for nodes with no GPU.
      nodeSelector:
        meshtrace/engine: "true"
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: monitor
          image: meshtrace:latest
          imagePullPolicy: IfNotPresent
          command: [meshtrace, monitor, --host, 0.0.0.0]
          env:
            - name: MESHTRACE_MONITOR_TOKEN
              valueFrom:
                secretKeyRef: { name: meshtrace-monitor, key: token }
            # The driver's monitoring library for every GPU, without claiming any.
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
            - { name: NVIDIA_DRIVER_CAPABILITIES, value: utility }
          ports:
            - { name: metrics, containerPort: 9465 }
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
          resources:
            requests: { cpu: 50m, memory: 96Mi }
            limits: { memory: 256Mi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # An engine's sockets and model file; the memory controllers' counters.
              add: [SYS_PTRACE, DAC_READ_SEARCH, PERFMON]
          volumeMounts:
            - { name: calibration, mountPath: /var/cache/meshtrace, readOnly: true }
            - { name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true }
      volumes:
        - name: cgroups # The node's, for each engine's CPU quota. A container has only its own.
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        - name: calibration # On the idle node: XDG_CACHE_HOME=/var/cache/meshtrace meshtrace calibrate
          hostPath: { path: /var/cache/meshtrace, type: DirectoryOrCreate }
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: meshtrace-monitor
  labels:
    release: kube-prometheus-stack
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: meshtrace-monitor
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - { sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance }
      authorization:
        credentials: { name: meshtrace-monitor, key: token }
