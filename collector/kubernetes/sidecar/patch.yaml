# Adds `meshtrace proxy` to an engine's pods. Edit the three lines marked EDIT, and then:
#   kubectl patch deployment ENGINE --patch-file kubernetes/sidecar/patch.yaml
# Once it has rolled out, change the `targetPort` of the engine's Service to `meshtrace`.
spec:
  template:
    metadata:
      labels:
        meshtrace/sidecar: "true"
      annotations:
        kubectl.kubernetes.io/default-container: engine # EDIT: as below, so that `kubectl logs` shows the engine's.
    spec:
      shareProcessNamespace: true # The pod's own, to see the engine's command line and CPU time.
      terminationGracePeriodSeconds: 300 # Longer than your longest call.
      containers:
        - name: engine # EDIT: the name of the engine's container.
          lifecycle:
            preStop: # An engine may drop its calls at SIGTERM. This holds that back until the proxy has none.
              httpGet: { path: /meshtrace/drained, port: 11435 }
        # Not an init container that keeps running: that would get its SIGTERM only after the engine has ended.
        - name: meshtrace
          image: meshtrace:latest
          imagePullPolicy: IfNotPresent
          command: [meshtrace, proxy, --host, 0.0.0.0, --port, "11435", --no-calibrate]
          args: ["http://127.0.0.1:8000", --service-name, engine] # EDIT: its port, and one name for all its replicas.
          env:
            - { name: MESHTRACE_JOURNAL, value: /var/log/meshtrace/requests.jsonl }
            - { name: XDG_CACHE_HOME, value: /var/cache/meshtrace }
            - name: MESHTRACE_MONITOR_TOKEN
              valueFrom:
                secretKeyRef: { name: meshtrace-monitor, key: token }
          ports:
            - { name: meshtrace, containerPort: 11435 }
          # They ask only the proxy. The engine keeps its own probes, and a pod is ready once both are.
          startupProbe:
            httpGet: { path: /meshtrace/healthz, port: meshtrace }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /meshtrace/healthz, port: meshtrace }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /meshtrace/healthz, port: meshtrace }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # New calls keep coming until every node knows that the pod is ending.
              exec: { command: [sleep, "5"] }
          resources: # No CPU limit: throttling would delay every token.
            requests: { cpu: 100m, memory: 192Mi }
            limits: { memory: 768Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: meshtrace-journal, mountPath: /var/log/meshtrace }
            - { name: meshtrace-cache, mountPath: /var/cache/meshtrace }
      volumes:
        - name: meshtrace-journal # It rotates within 1.3 GiB, and is lost with the pod.
          emptyDir: {}
        - name: meshtrace-cache
          emptyDir: {}
