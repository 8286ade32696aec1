# Written by `make generate`. Change dashboards/generate instead.
apiVersion: 1
groups:
- orgId: 1
  name: meshtrace
  folder: meshtrace
  interval: 1m
  rules:
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: It has sent nothing for {{ printf "%.1f" .Values.A.Value }} s, while calls were waiting for it.
      lever: Restart the engine, after saving its log. Give the app's model calls a timeout.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceenginehung
      summary: '{{ .Labels.service_name }}: the engine at {{ .Labels.server_address }}:{{ .Labels.server_port }} is hung: it accepts calls and answers none'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: min by (service_name, server_address, server_port) (label_replace(label_join(meshtrace_engine_silence_seconds > 0, "place", " ", "server_address", "pod", "instance"), "server_address", "$1$2$3", "place", "(?:127[.][0-9.]+|localhost|::1) (?:([^ ]+) .*| (.+):[^:]*| (.+))"))
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: min by (service_name, server_address, server_port) (label_replace(label_join(meshtrace_engine_silence_seconds > 0, "place", " ", "server_address", "pod", "instance"), "server_address", "$1$2$3", "place", "(?:127[.][0-9.]+|localhost|::1) (?:([^ ]+) .*| (.+):[^:]*| (.+))")) / (max by (service_name, server_address, server_port) (label_replace(label_join(meshtrace_engine_usual_silence_seconds, "place", " ", "server_address", "pod", "instance"), "server_address", "$1$2$3", "place", "(?:127[.][0-9.]+|localhost|::1) (?:([^ ]+) .*| (.+):[^:]*| (.+))")) or min by (service_name, server_address, server_port) (label_replace(label_join(meshtrace_engine_silence_seconds > 0, "place", " ", "server_address", "pod", "instance"), "server_address", "$1$2$3", "place", "(?:127[.][0-9.]+|localhost|::1) (?:([^ ]+) .*| (.+):[^:]*| (.+))")) * 0 + 150)
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 45 && $B > 2
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 30s
    labels:
      severity: critical
    noDataState: OK
    title: MeshtraceEngineHung
    uid: meshtrace-engine-hung
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: Nothing has come back for {{ printf "%.1f" .Values.A.Value }} s.
      lever: Check what it waits for, and give that wait a timeout.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracerequestsstuck
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: a request is stuck, waiting for {{ .Labels.waits_for }} {{ .Labels.target }}'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: max by (service_name, agent, waits_for, target) (meshtrace_longest_wait_seconds)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: max by (service_name, agent, waits_for, target) (meshtrace_longest_wait_seconds) / on (service_name, agent) group_left () (histogram_quantile(0.99, sum by (service_name, agent, le) (rate(meshtrace_request_duration_seconds_bucket[6h]))) > 0)
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 300 && $B > 2
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceRequestsStuck
    uid: meshtrace-requests-stuck
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.1f" .Values.A.Value }}% of the calls in the last 5 minutes failed. If the app catches these errors, its own error rate does not show them.'
      lever: Start the engine if it is down. If it is up, the traces give the status and the type of its error.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracemodelcallsfail
      summary: '{{ .Labels.service_name }}: the engine at {{ .Labels.server_address }}:{{ .Labels.server_port }} fails calls to {{ .Labels.gen_ai_request_model }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22error%22%3A%22true%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * sum by (service_name, server_address, server_port, gen_ai_request_model) (label_replace(label_join(((last_over_time(gen_ai_client_operation_duration_seconds_count{error_type!~"|cancelled"}[5m]) unless last_over_time(gen_ai_client_operation_duration_seconds_count{error_type!~"|cancelled"}[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(gen_ai_client_operation_duration_seconds_count{error_type!~"|cancelled"}[5m])), "place", " ", "server_address", "pod", "instance"), "server_address", "$1$2$3", "place", "(?:127[.][0-9.]+|localhost|::1) (?:([^ ]+) .*| (.+):[^:]*| (.+))")) / (sum by (service_name, server_address, server_port, gen_ai_request_model) (label_replace(label_join(((last_over_time(gen_ai_client_operation_duration_seconds_count[5m]) unless last_over_time(gen_ai_client_operation_duration_seconds_count[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(gen_ai_client_operation_duration_seconds_count[5m])), "place", " ", "server_address", "pod", "instance"), "server_address", "$1$2$3", "place", "(?:127[.][0-9.]+|localhost|::1) (?:([^ ]+) .*| (.+):[^:]*| (.+))")) > 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, server_address, server_port, gen_ai_request_model) (label_replace(label_join(((last_over_time(gen_ai_client_operation_duration_seconds_count{error_type!~"|cancelled"}[5m]) unless last_over_time(gen_ai_client_operation_duration_seconds_count{error_type!~"|cancelled"}[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(gen_ai_client_operation_duration_seconds_count{error_type!~"|cancelled"}[5m])), "place", " ", "server_address", "pod", "instance"), "server_address", "$1$2$3", "place", "(?:127[.][0-9.]+|localhost|::1) (?:([^ ]+) .*| (.+):[^:]*| (.+))"))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 50 && $B >= 5
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 1m
    labels:
      severity: critical
    noDataState: OK
    title: MeshtraceModelCallsFail
    uid: meshtrace-model-calls-fail
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.E.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.E.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Connect the cards by NVLink or peer-to-peer, or divide each layer among fewer of them.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceinterconnect
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: GPUs wait for each other''s data{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22interconnect%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="interconnect"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="interconnect"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="interconnect", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="interconnect", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="interconnect", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="interconnect"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: max by (service_name, agent) (label_replace(((sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]))) / (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) > 0)) unless on (service_name, agent) last_over_time(meshtrace_objective_requests_total{objective="duration"}[1h]), 'objective', 'common', '', '') or (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[10m]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total{met="false"}[10m])) / (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total[10m]) unless last_over_time(meshtrace_objective_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total[10m])) > 0)))
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="interconnect"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="interconnect"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="interconnect"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: E
      refId: E
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D > 0.01 && $E >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceInterconnect
    uid: meshtrace-interconnect
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-engines?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Give the KV cache more memory, keep it in 8 bits, or add a replica. More slots do not help.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracekvcachefull
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: calls wait for room in the KV cache, though slots are free{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22kv_cache_full%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="kv_cache_full"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="kv_cache_full"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="kv_cache_full", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="kv_cache_full", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="kv_cache_full", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_cache_full"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="kv_cache_full"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="kv_cache_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="kv_cache_full"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceKvCacheFull
    uid: meshtrace-kv-cache-full
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Run that function in a thread, or use an async client in it. One that keeps the GIL needs a process.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceeventloopblocked
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: another task holds the event loop{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22event_loop_blocked%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="event_loop_blocked"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="event_loop_blocked"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="event_loop_blocked", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="event_loop_blocked", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="event_loop_blocked", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="event_loop_blocked"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="event_loop_blocked"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="event_loop_blocked"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="event_loop_blocked"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceEventLoopBlocked
    uid: meshtrace-event-loop-blocked
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-engines?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Send long prompts to a server of their own, or evaluate them in smaller pieces.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceprefillinterference
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: calls stand still while other calls'' prompts are evaluated{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22prefill_interference%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="prefill_interference"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="prefill_interference"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="prefill_interference", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="prefill_interference", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="prefill_interference", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefill_interference"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="prefill_interference"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="prefill_interference"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="prefill_interference"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtracePrefillInterference
    uid: meshtrace-prefill-interference
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Give the KV cache more memory, or run fewer or shorter sequences at once.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracekvpreemption
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: the engine evicts sequences for lack of KV memory{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22kv_preemption%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="kv_preemption"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="kv_preemption"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="kv_preemption", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="kv_preemption", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="kv_preemption", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="kv_preemption"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="kv_preemption"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="kv_preemption"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="kv_preemption"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceKvPreemption
    uid: meshtrace-kv-preemption
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Fix the GPU''s power limit or its cooling.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracegputhrottled
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: the GPU''s clock is throttled{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22gpu_throttled%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="gpu_throttled"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="gpu_throttled"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="gpu_throttled", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="gpu_throttled", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="gpu_throttled", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_throttled"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="gpu_throttled"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="gpu_throttled"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="gpu_throttled"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceGpuThrottled
    uid: meshtrace-gpu-throttled
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Run no more threads than the container''s CPU limit has cores, or raise the limit.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracecpuquota
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: the engine is throttled by its CPU limit{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22cpu_quota%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="cpu_quota"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="cpu_quota"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="cpu_quota", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="cpu_quota", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="cpu_quota", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_quota"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="cpu_quota"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="cpu_quota"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="cpu_quota"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceCpuQuota
    uid: meshtrace-cpu-quota
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Give the engine more RAM, or use a smaller model.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracepaging
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: weights are read back from disk{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22paging%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="paging"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="paging"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="paging"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="paging"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="paging"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="paging"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="paging"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="paging", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="paging", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="paging", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="paging"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="paging"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="paging"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="paging"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="paging"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="paging"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="paging"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtracePaging
    uid: meshtrace-paging
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Run no more threads than the engine has cores, and move other work off those cores.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracecpucontention
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: the engine''s threads wait for a core{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22cpu_contention%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="cpu_contention"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="cpu_contention"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="cpu_contention", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="cpu_contention", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="cpu_contention", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cpu_contention"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="cpu_contention"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="cpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="cpu_contention"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceCpuContention
    uid: meshtrace-cpu-contention
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Move the other process to another GPU, or run it at another time.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracegpucontention
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: another process takes the GPU''s time{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22gpu_contention%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="gpu_contention"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="gpu_contention"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="gpu_contention", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="gpu_contention", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="gpu_contention", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="gpu_contention"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="gpu_contention"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="gpu_contention"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="gpu_contention"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceGpuContention
    uid: meshtrace-gpu-contention
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-engines?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.E.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.E.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Limit the agent that fills the batch, or add a replica. Batches trade each call''s speed for throughput.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracebatching
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: other sequences share each decode step and lengthen it{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22batching%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="batching"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="batching"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="batching"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="batching"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="batching"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="batching"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="batching"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="batching", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="batching", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="batching", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="batching"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="batching"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="batching"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="batching"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: max by (service_name, agent) (label_replace(((sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]))) / (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) > 0)) unless on (service_name, agent) last_over_time(meshtrace_objective_requests_total{objective="duration"}[1h]), 'objective', 'common', '', '') or (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[10m]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total{met="false"}[10m])) / (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total[10m]) unless last_over_time(meshtrace_objective_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total[10m])) > 0)))
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="batching"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="batching"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="batching"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: E
      refId: E
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D > 0.01 && $E >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceBatching
    uid: meshtrace-batching
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.E.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.E.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Simplify the schema, or ask for the format in the prompt and validate the answer in the app.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceconstrainedsampling
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: a grammar or a schema is checked on the CPU for each token{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22constrained_sampling%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="constrained_sampling"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="constrained_sampling"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="constrained_sampling", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="constrained_sampling", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="constrained_sampling", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="constrained_sampling"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: max by (service_name, agent) (label_replace(((sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]))) / (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) > 0)) unless on (service_name, agent) last_over_time(meshtrace_objective_requests_total{objective="duration"}[1h]), 'objective', 'common', '', '') or (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[10m]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total{met="false"}[10m])) / (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total[10m]) unless last_over_time(meshtrace_objective_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total[10m])) > 0)))
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="constrained_sampling"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="constrained_sampling"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="constrained_sampling"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: E
      refId: E
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D > 0.01 && $E >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceConstrainedSampling
    uid: meshtrace-constrained-sampling
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-engines?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}{{ if ge .Values.E.Value 0.0 }} The cache had {{ printf "%.0f" .Values.E.Value }} prompt tokens (hit).{{ end }}{{ if ge .Values.F.Value 0.0 }} {{ printf "%.0f" .Values.F.Value }} had been sent before and were evaluated again (miss).{{ end }}{{ if ge .Values.G.Value 0.0 }} {{ printf "%.0f" .Values.G.Value }} were new.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Keep the start of the prompt the same, and give the engine room for every active conversation.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracecachemisses
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: prefill evaluates the same prompt text again{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22prefix_cache_miss%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="prefix_cache_miss"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="prefix_cache_miss"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="prefix_cache_miss", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="prefix_cache_miss", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="prefix_cache_miss", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="prefix_cache_miss"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="prefix_cache_miss"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="prefix_cache_miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="prefix_cache_miss"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (sum by (service_name, agent) ((last_over_time(meshtrace_prompt_tokens_total{cache="hit"}[10m]) unless last_over_time(meshtrace_prompt_tokens_total{cache="hit"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_prompt_tokens_total{cache="hit"}[10m]))) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: E
      refId: E
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (sum by (service_name, agent) ((last_over_time(meshtrace_prompt_tokens_total{cache="miss"}[10m]) unless last_over_time(meshtrace_prompt_tokens_total{cache="miss"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_prompt_tokens_total{cache="miss"}[10m]))) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: F
      refId: F
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (sum by (service_name, agent) ((last_over_time(meshtrace_prompt_tokens_total{cache="new"}[10m]) unless last_over_time(meshtrace_prompt_tokens_total{cache="new"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_prompt_tokens_total{cache="new"}[10m]))) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: G
      refId: G
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1 && $E >= -1 && $F >= -1 && $G >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceCacheMisses
    uid: meshtrace-cache-misses
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Cache the tool''s result within a request.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceredundantcalls
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: a tool is called again with the same arguments{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22redundant_calls%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="redundant_calls"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="redundant_calls"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="redundant_calls", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="redundant_calls", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="redundant_calls", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="redundant_calls"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="redundant_calls"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="redundant_calls"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="redundant_calls"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceRedundantCalls
    uid: meshtrace-redundant-calls
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Fix what the attempts fail with. A 429 or a 503 means that a server or a gateway is at its limit.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceretries
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: calls fail, and are tried again{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22retries%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="retries"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="retries"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="retries"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="retries"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="retries"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="retries"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="retries"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="retries", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="retries", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="retries", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="retries"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="retries"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="retries"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="retries"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="retries"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="retries"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="retries"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceRetries
    uid: meshtrace-retries
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.E.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.E.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Speed up or cache that service, or make independent calls in parallel.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceslowdependency
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: a call to another service, or to an embedding model, is slow{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22slow_dependency%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="slow_dependency"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="slow_dependency"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="slow_dependency", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="slow_dependency", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="slow_dependency", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_dependency"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: max by (service_name, agent) (label_replace(((sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]))) / (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) > 0)) unless on (service_name, agent) last_over_time(meshtrace_objective_requests_total{objective="duration"}[1h]), 'objective', 'common', '', '') or (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[10m]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total{met="false"}[10m])) / (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total[10m]) unless last_over_time(meshtrace_objective_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total[10m])) > 0)))
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="slow_dependency"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="slow_dependency"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="slow_dependency"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: E
      refId: E
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D > 0.01 && $E >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceSlowDependency
    uid: meshtrace-slow-dependency
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Make the weights fit in GPU memory.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceweightsnotresident
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: the weights cross PCIe for every token{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22weights_not_resident%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="weights_not_resident"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="weights_not_resident"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="weights_not_resident", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="weights_not_resident", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="weights_not_resident", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="weights_not_resident"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="weights_not_resident"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="weights_not_resident"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="weights_not_resident"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceWeightsNotResident
    uid: meshtrace-weights-not-resident
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Raise the pool''s limit, or close streams that are left open. A pool that limits the load on the engine on purpose is a queue: then add capacity.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceconnectionpool
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: calls wait for a connection in the client''s own pool{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22connection_pool%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="connection_pool"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="connection_pool"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="connection_pool", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="connection_pool", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="connection_pool", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="connection_pool"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="connection_pool"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="connection_pool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="connection_pool"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceConnectionPool
    uid: meshtrace-connection-pool
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Make the model fit in GPU memory, with fewer bits or a shorter context.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracepartialoffload
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: a part of the model runs on the CPU{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22partial_offload%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="partial_offload"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="partial_offload"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="partial_offload", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="partial_offload", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="partial_offload", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="partial_offload"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="partial_offload"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="partial_offload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="partial_offload"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtracePartialOffload
    uid: meshtrace-partial-offload
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Use one context size for every call, and make room for each model.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracereloads
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: the model is loaded again and again{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22reload%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="reload"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="reload"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="reload"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="reload"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="reload"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="reload"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="reload"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="reload", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="reload", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="reload", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="reload"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="reload"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="reload"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="reload"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="reload"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="reload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="reload"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceReloads
    uid: meshtrace-reloads
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-engines?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Limit or move the agent that was ahead. If it is the same agent, add slots or replicas.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceoverload
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: there is more work than slots{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22overload%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="overload"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="overload"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="overload"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="overload"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="overload"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="overload"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="overload"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="overload", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="overload", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="overload", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="overload"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="overload"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="overload"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="overload"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="overload"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="overload"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="overload"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceOverload
    uid: meshtrace-overload
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Keep connections open, fix the name or the route, or move the app nearer to the engine.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceslowlink
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: the network or a gateway in front of the engine is slow{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22slow_link%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="slow_link"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="slow_link"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="slow_link", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="slow_link", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="slow_link", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_link"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="slow_link"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="slow_link"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="slow_link"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceSlowLink
    uid: meshtrace-slow-link
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.E.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.E.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Speed up or cache that tool, or run its calls in parallel.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceslowtool
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: a tool is slow{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22slow_tool%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="slow_tool"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="slow_tool"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="slow_tool", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="slow_tool", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="slow_tool", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="slow_tool"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: max by (service_name, agent) (label_replace(((sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m]))) / (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[10m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_request_duration_seconds_count[10m])) > 0)) unless on (service_name, agent) last_over_time(meshtrace_objective_requests_total{objective="duration"}[1h]), 'objective', 'common', '', '') or (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[10m]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total{met="false"}[10m])) / (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total[10m]) unless last_over_time(meshtrace_objective_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_objective_requests_total[10m])) > 0)))
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="slow_tool"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="slow_tool"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="slow_tool"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: E
      refId: E
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D > 0.01 && $E >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceSlowTool
    uid: meshtrace-slow-tool
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent {{ printf "%.1f" .Values.A.Value }} s in {{ .Labels.phase }}.{{ if ge .Values.D.Value 0.0 }} In all, this cause took {{ printf "%.0f" .Values.D.Value }}% of the agent's time.{{ end }}
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Keep the model loaded.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracecoldloads
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: requests find the model unloaded{{ with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.bottleneck.cause%22%3A%22cold_load%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_seconds_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_bottleneck_seconds_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_seconds_total{cause="cold_load"}[10m])) / (sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m])) > 0) * on (service_name, agent) group_left (subject) ((topk by (service_name, agent) (1, sum by (service_name, agent, subject) ((last_over_time(meshtrace_bottleneck_subject_requests_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_bottleneck_subject_requests_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_subject_requests_total{cause="cold_load"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m])) ^ 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="cold_load", kind!="tradeoff"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="cold_load", kind!="tradeoff"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="cold_load", kind!="tradeoff"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase, domain, cause) ((last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total{cause="cold_load"}[10m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[10m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_bottleneck_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total{cause="cold_load"}[10m]) unless last_over_time(meshtrace_cause_seconds_total{cause="cold_load"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total{cause="cold_load"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_cause_seconds_total[10m]) unless last_over_time(meshtrace_cause_seconds_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_cause_seconds_total[10m])) > 0)) or group by (service_name, agent) (meshtrace_requests_total) * -1
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 1 && $B >= 5 && $C > 0.3 && $D >= -1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceColdLoads
    uid: meshtrace-cold-loads
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: It was the bottleneck of {{ printf "%.1f" .Values.A.Value }}% of the requests that were explained in the last 30 minutes, and of under 20% in the 6 hours before.
      lever: 'Find what changed: the Releases dashboard compares bundles.'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracebindingphasechanged
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: {{ .Labels.phase }} is now the bottleneck of most requests'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * sum by (service_name, agent, phase) ((last_over_time(meshtrace_bottleneck_requests_total[30m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_bottleneck_requests_total[30m])) / on (service_name, agent) group_left () (sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[30m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_bottleneck_requests_total[30m])) > 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, phase) ((last_over_time(meshtrace_bottleneck_requests_total[30m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_bottleneck_requests_total[30m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (sum by (service_name, agent, phase) (increase(meshtrace_bottleneck_requests_total[6h] offset 30m)) / on (service_name, agent) group_left () (sum by (service_name, agent) (increase(meshtrace_bottleneck_requests_total[6h] offset 30m)) > 0)) or 0 * sum by (service_name, agent, phase) ((last_over_time(meshtrace_bottleneck_requests_total[30m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_bottleneck_requests_total[30m]))
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent) (increase(meshtrace_bottleneck_requests_total[6h] offset 30m)) or 0 * sum by (service_name, agent) ((last_over_time(meshtrace_bottleneck_requests_total[30m]) unless last_over_time(meshtrace_bottleneck_requests_total[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_bottleneck_requests_total[30m]))
        instant: true
        range: false
        refId: D
      refId: D
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 60 && $B >= 20 && $C < 0.2 && $D >= 20
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 5m
    labels:
      severity: info
    noDataState: OK
    title: MeshtraceBindingPhaseChanged
    uid: meshtrace-binding-phase-changed
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: Its accepted requests take {{ printf "%.1f" .Values.A.Value }}% longer on average than those of 3 to 6 hours ago.
      lever: Compare the two bundles, and roll back if the new one is the cause.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracereleaseslower
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: bundle {{ .Labels.bundle }} is slower than the previous release'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * (sum by (service_name, agent, bundle) (increase(meshtrace_request_duration_seconds_sum{outcome="accepted"}[30m]) * on (job, instance) group_left (bundle) topk by (job, instance) (1, max by (service_name, job, instance, bundle) (meshtrace_info{bundle!=""}) unless on (service_name, bundle) last_over_time(meshtrace_info[1h] offset 3h))) / (sum by (service_name, agent, bundle) (increase(meshtrace_request_duration_seconds_count{outcome="accepted"}[30m]) * on (job, instance) group_left (bundle) topk by (job, instance) (1, max by (service_name, job, instance, bundle) (meshtrace_info{bundle!=""}) unless on (service_name, bundle) last_over_time(meshtrace_info[1h] offset 3h))) > 0)) / on (service_name, agent) group_left () (sum by (service_name, agent) (increase(meshtrace_request_duration_seconds_sum{outcome="accepted"}[3h] offset 3h)) / (sum by (service_name, agent) (increase(meshtrace_request_duration_seconds_count{outcome="accepted"}[3h] offset 3h)) > 0) or max by (service_name, agent) (sum by (service_name, agent, bundle) (increase(meshtrace_request_duration_seconds_sum{outcome="accepted"}[30m]) * on (job, instance) group_left (bundle) topk by (job, instance) (1, max by (service_name, job, instance, bundle) (meshtrace_info{bundle!=""}) unless on (service_name, bundle) last_over_time(meshtrace_info[1h] offset 3h))) / (sum by (service_name, agent, bundle) (increase(meshtrace_request_duration_seconds_count{outcome="accepted"}[30m]) * on (job, instance) group_left (bundle) topk by (job, instance) (1, max by (service_name, job, instance, bundle) (meshtrace_info{bundle!=""}) unless on (service_name, bundle) last_over_time(meshtrace_info[1h] offset 3h))) > 0))) - 100
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, bundle) (increase(meshtrace_request_duration_seconds_count{outcome="accepted"}[30m]) * on (job, instance) group_left (bundle) topk by (job, instance) (1, max by (service_name, job, instance, bundle) (meshtrace_info{bundle!=""}) unless on (service_name, bundle) last_over_time(meshtrace_info[1h] offset 3h)))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent) (increase(meshtrace_request_duration_seconds_count{outcome="accepted"}[3h] offset 3h)) or 0 * max by (service_name, agent) (sum by (service_name, agent, bundle) (increase(meshtrace_request_duration_seconds_count{outcome="accepted"}[30m]) * on (job, instance) group_left (bundle) topk by (job, instance) (1, max by (service_name, job, instance, bundle) (meshtrace_info{bundle!=""}) unless on (service_name, bundle) last_over_time(meshtrace_info[1h] offset 3h))))
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 50 && $B >= 30 && $C >= 30
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 15m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceReleaseSlower
    uid: meshtrace-release-slower
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.0f" .Values.A.Value }} requests had this warning in the last 10 minutes.'
      lever: Free memory, or shorten the context, before the next longer prompt no longer fits.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracehbmnearlyfull
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: the GPU''s memory is nearly full'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent) ((last_over_time(meshtrace_warnings_total{warning="hbm_nearly_full"}[10m]) unless last_over_time(meshtrace_warnings_total{warning="hbm_nearly_full"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_warnings_total{warning="hbm_nearly_full"}[10m]))
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 3
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceHbmNearlyFull
    uid: meshtrace-hbm-nearly-full
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.0f" .Values.A.Value }} requests had this warning in the last 10 minutes.'
      lever: Raise the context size (num_ctx on Ollama), or send a shorter prompt.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracepromptstruncated
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: the engine cuts prompts that do not fit its context'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent) ((last_over_time(meshtrace_warnings_total{warning="prompt_truncated"}[10m]) unless last_over_time(meshtrace_warnings_total{warning="prompt_truncated"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_warnings_total{warning="prompt_truncated"}[10m]))
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 3
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtracePromptsTruncated
    uid: meshtrace-prompts-truncated
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.0f" .Values.A.Value }} requests had this warning in the last 10 minutes.'
      lever: 'Turn off buffering and compression in the proxy in front of the engine: `proxy_buffering off` in nginx.'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracestreamsbuffered
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: streamed tokens reach the app long after the engine made them'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent) ((last_over_time(meshtrace_warnings_total{warning="stream_buffered"}[10m]) unless last_over_time(meshtrace_warnings_total{warning="stream_buffered"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_warnings_total{warning="stream_buffered"}[10m]))
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A >= 3
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceStreamsBuffered
    uid: meshtrace-streams-buffered
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.1f" .Values.A.Value }}% of the requests in the last hour took over 10 s. The target allows 1%.'
      lever: Open the dashboard "What is slow". Its panel "What to change first" has the fixes.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracelatencyburnsfast
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: too many requests take over 10 s'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[1h]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 1h) unless on (job, instance) (last_over_time(meshtrace_info[1h]) unless last_over_time(meshtrace_info[10m] offset 1h))) or increase(meshtrace_request_duration_seconds_count[1h])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[1h]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 1h) unless on (job, instance) (last_over_time(meshtrace_info[1h]) unless last_over_time(meshtrace_info[10m] offset 1h))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[1h]))) / (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[1h]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 1h) unless on (job, instance) (last_over_time(meshtrace_info[1h]) unless last_over_time(meshtrace_info[10m] offset 1h))) or increase(meshtrace_request_duration_seconds_count[1h])) > 0)) unless on (service_name, agent) last_over_time(meshtrace_objective_requests_total{objective="duration"}[1h])
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[5m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(meshtrace_request_duration_seconds_count[5m])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[5m]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[5m]))) / (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[5m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(meshtrace_request_duration_seconds_count[5m])) > 0)
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: ((sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[1h]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 1h) unless on (job, instance) (last_over_time(meshtrace_info[1h]) unless last_over_time(meshtrace_info[10m] offset 1h))) or increase(meshtrace_request_duration_seconds_count[1h])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[1h]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 1h) unless on (job, instance) (last_over_time(meshtrace_info[1h]) unless last_over_time(meshtrace_info[10m] offset 1h))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[1h])))) unless on (service_name, agent) (sum by (service_name, agent) ((last_over_time(meshtrace_inner_requests_total[5m]) unless last_over_time(meshtrace_inner_requests_total[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(meshtrace_inner_requests_total[5m])) > 0.9 * sum by (service_name, agent) ((last_over_time(meshtrace_requests_total[5m]) unless last_over_time(meshtrace_requests_total[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(meshtrace_requests_total[5m])))
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 14.4 && $B > 14.4 && $C >= 5
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: critical
    noDataState: OK
    title: MeshtraceLatencyBurnsFast
    uid: meshtrace-latency-burns-fast
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.1f" .Values.A.Value }}% of the requests in the last 6 hours took over 10 s. The target allows 1%.'
      lever: Open the dashboard "What is slow". Its panel "What to change first" has the fixes.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracelatencyburnsslowly
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: too many requests take over 10 s'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (100 * (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[6h]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 6h) unless on (job, instance) (last_over_time(meshtrace_info[6h]) unless last_over_time(meshtrace_info[10m] offset 6h))) or increase(meshtrace_request_duration_seconds_count[6h])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[6h]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 6h) unless on (job, instance) (last_over_time(meshtrace_info[6h]) unless last_over_time(meshtrace_info[10m] offset 6h))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[6h]))) / (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[6h]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 6h) unless on (job, instance) (last_over_time(meshtrace_info[6h]) unless last_over_time(meshtrace_info[10m] offset 6h))) or increase(meshtrace_request_duration_seconds_count[6h])) > 0)) unless on (service_name, agent) last_over_time(meshtrace_objective_requests_total{objective="duration"}[1h])
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[30m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_request_duration_seconds_count[30m])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[30m]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[30m]))) / (sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[30m]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_request_duration_seconds_count[30m])) > 0)
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: ((sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_count[6h]) unless last_over_time(meshtrace_request_duration_seconds_count[10m] offset 6h) unless on (job, instance) (last_over_time(meshtrace_info[6h]) unless last_over_time(meshtrace_info[10m] offset 6h))) or increase(meshtrace_request_duration_seconds_count[6h])) - sum by (service_name, agent) ((last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[6h]) unless last_over_time(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[10m] offset 6h) unless on (job, instance) (last_over_time(meshtrace_info[6h]) unless last_over_time(meshtrace_info[10m] offset 6h))) or increase(meshtrace_request_duration_seconds_bucket{le=~"10([.]0)?"}[6h])))) unless on (service_name, agent) (sum by (service_name, agent) ((last_over_time(meshtrace_inner_requests_total[30m]) unless last_over_time(meshtrace_inner_requests_total[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_inner_requests_total[30m])) > 0.9 * sum by (service_name, agent) ((last_over_time(meshtrace_requests_total[30m]) unless last_over_time(meshtrace_requests_total[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_requests_total[30m])))
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 6 && $B > 6 && $C >= 5
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceLatencyBurnsSlowly
    uid: meshtrace-latency-burns-slowly
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.1f" .Values.A.Value }}% of the requests in the last hour missed the {{ .Labels.objective }} objective. The target allows 1%.'
      lever: Open the dashboard "What is slow". Its panel "What to change first" has the fixes.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceobjectiveburnsfast
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: too many requests miss the {{ .Labels.objective }} objective'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[1h]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 1h) unless on (job, instance) (last_over_time(meshtrace_info[1h]) unless last_over_time(meshtrace_info[10m] offset 1h))) or increase(meshtrace_objective_requests_total{met="false"}[1h])) / (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total[1h]) unless last_over_time(meshtrace_objective_requests_total[10m] offset 1h) unless on (job, instance) (last_over_time(meshtrace_info[1h]) unless last_over_time(meshtrace_info[10m] offset 1h))) or increase(meshtrace_objective_requests_total[1h])) > 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[5m]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(meshtrace_objective_requests_total{met="false"}[5m])) / (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total[5m]) unless last_over_time(meshtrace_objective_requests_total[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(meshtrace_objective_requests_total[5m])) > 0)
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[1h]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 1h) unless on (job, instance) (last_over_time(meshtrace_info[1h]) unless last_over_time(meshtrace_info[10m] offset 1h))) or increase(meshtrace_objective_requests_total{met="false"}[1h]))
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 14.4 && $B > 14.4 && $C >= 5
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: critical
    noDataState: OK
    title: MeshtraceObjectiveBurnsFast
    uid: meshtrace-objective-burns-fast
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.1f" .Values.A.Value }}% of the requests in the last 6 hours missed the {{ .Labels.objective }} objective. The target allows 1%.'
      lever: Open the dashboard "What is slow". Its panel "What to change first" has the fixes.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceobjectiveburnsslowly
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: too many requests miss the {{ .Labels.objective }} objective'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[6h]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 6h) unless on (job, instance) (last_over_time(meshtrace_info[6h]) unless last_over_time(meshtrace_info[10m] offset 6h))) or increase(meshtrace_objective_requests_total{met="false"}[6h])) / (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total[6h]) unless last_over_time(meshtrace_objective_requests_total[10m] offset 6h) unless on (job, instance) (last_over_time(meshtrace_info[6h]) unless last_over_time(meshtrace_info[10m] offset 6h))) or increase(meshtrace_objective_requests_total[6h])) > 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[30m]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_objective_requests_total{met="false"}[30m])) / (sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total[30m]) unless last_over_time(meshtrace_objective_requests_total[10m] offset 30m) unless on (job, instance) (last_over_time(meshtrace_info[30m]) unless last_over_time(meshtrace_info[10m] offset 30m))) or increase(meshtrace_objective_requests_total[30m])) > 0)
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent, objective) ((last_over_time(meshtrace_objective_requests_total{met="false"}[6h]) unless last_over_time(meshtrace_objective_requests_total{met="false"}[10m] offset 6h) unless on (job, instance) (last_over_time(meshtrace_info[6h]) unless last_over_time(meshtrace_info[10m] offset 6h))) or increase(meshtrace_objective_requests_total{met="false"}[6h]))
        instant: true
        range: false
        refId: C
      refId: C
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 6 && $B > 6 && $C >= 5
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceObjectiveBurnsSlowly
    uid: meshtrace-objective-burns-slowly
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.1f" .Values.A.Value }}% of the requests in the last 10 minutes failed or timed out.'
      lever: '{{ with .Labels.fix }}{{ . }}{{ else }}Open the traces, and fix the most common reason, or roll back the bundle that brought it.{{ end }}'
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracefailures
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: requests fail{{ with .Labels.fix }}. {{ . }}{{ end }}'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22error%22%3A%22true%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * sum by (service_name, agent) ((last_over_time(meshtrace_requests_total{outcome=~"error|timeout"}[10m]) unless last_over_time(meshtrace_requests_total{outcome=~"error|timeout"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_requests_total{outcome=~"error|timeout"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_requests_total[10m]) unless last_over_time(meshtrace_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_requests_total[10m])) > 0) * on (service_name, agent) group_left (kind, fix) ((topk by (service_name, agent) (1, sum by (service_name, agent, kind, fix) ((last_over_time(meshtrace_fix_requests_total{cause="call_failed"}[10m]) unless last_over_time(meshtrace_fix_requests_total{cause="call_failed"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_fix_requests_total{cause="call_failed"}[10m]))) > on (service_name, agent) group_left () 0.2 * sum by (service_name, agent) ((last_over_time(meshtrace_requests_total{outcome=~"error|timeout"}[10m]) unless last_over_time(meshtrace_requests_total{outcome=~"error|timeout"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_requests_total{outcome=~"error|timeout"}[10m]))) ^ 0 or on (service_name, agent) sum by (service_name, agent) ((last_over_time(meshtrace_requests_total{outcome=~"error|timeout"}[10m]) unless last_over_time(meshtrace_requests_total{outcome=~"error|timeout"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_requests_total{outcome=~"error|timeout"}[10m])) ^ 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent) ((last_over_time(meshtrace_requests_total{outcome=~"error|timeout"}[10m]) unless last_over_time(meshtrace_requests_total{outcome=~"error|timeout"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_requests_total{outcome=~"error|timeout"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 5 && $B >= 5
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: critical
    noDataState: OK
    title: MeshtraceFailures
    uid: meshtrace-failures
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.1f" .Values.A.Value }}% of the requests in the last 10 minutes were rejected by the app''s own check.'
      lever: Open the traces, and fix the most common reason, or roll back the bundle that brought it.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracerejections
      summary: '{{ .Labels.service_name }}, agent {{ .Labels.agent }}: requests are rejected'
      traces_url: http://127.0.0.1:16686/search?service={{ .Labels.service_name | urlquery }}&tags=%7B%22meshtrace.outcome%22%3A%22rejected%22%7D
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * sum by (service_name, agent) ((last_over_time(meshtrace_requests_total{outcome=~"rejected"}[10m]) unless last_over_time(meshtrace_requests_total{outcome=~"rejected"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_requests_total{outcome=~"rejected"}[10m])) / (sum by (service_name, agent) ((last_over_time(meshtrace_requests_total[10m]) unless last_over_time(meshtrace_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, agent) ((last_over_time(meshtrace_requests_total{outcome=~"rejected"}[10m]) unless last_over_time(meshtrace_requests_total{outcome=~"rejected"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_requests_total{outcome=~"rejected"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 20 && $B >= 5
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceRejections
    uid: meshtrace-rejections
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: '{{ printf "%.1f" .Values.A.Value }}% of the requests in the last 10 minutes have no explanation. They are still counted, and the app is not affected.'
      lever: Give the analyser more CPU time, or spread the traffic over more hosts.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtraceunexplained
      summary: '{{ .Labels.service_name }}: meshtrace''s analyser has fallen behind, and explains only some requests'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: 100 * sum by (service_name) ((last_over_time(meshtrace_dropped_total{reason="verdict"}[10m]) unless last_over_time(meshtrace_dropped_total{reason="verdict"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_dropped_total{reason="verdict"}[10m])) / (sum by (service_name) ((last_over_time(meshtrace_requests_total[10m]) unless last_over_time(meshtrace_requests_total[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_requests_total[10m])) > 0)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name) ((last_over_time(meshtrace_dropped_total{reason="verdict"}[10m]) unless last_over_time(meshtrace_dropped_total{reason="verdict"}[10m] offset 10m) unless on (job, instance) (last_over_time(meshtrace_info[10m]) unless last_over_time(meshtrace_info[10m] offset 10m))) or increase(meshtrace_dropped_total{reason="verdict"}[10m]))
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 20 && $B >= 5
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 5m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceUnexplained
    uid: meshtrace-unexplained
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: It dropped {{ printf "%.0f" .Values.A.Value }} items in the last 5 minutes. The app is not affected.
      lever: Run `meshtrace doctor` beside the app.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracedrops
      summary: '{{ .Labels.service_name }}: meshtrace is dropping data ({{ .Labels.reason }})'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: sum by (service_name, reason) ((last_over_time(meshtrace_dropped_total{reason!="verdict"}[5m]) unless last_over_time(meshtrace_dropped_total{reason!="verdict"}[10m] offset 5m) unless on (job, instance) (last_over_time(meshtrace_info[5m]) unless last_over_time(meshtrace_info[10m] offset 5m))) or increase(meshtrace_dropped_total{reason!="verdict"}[5m]))
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 0
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 10m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceDrops
    uid: meshtrace-drops
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: Verdicts that need these readings say unknown (meshtrace_sampler_up is {{ printf "%.0f" .Values.A.Value }}). The app is not affected.
      lever: Run `meshtrace doctor` on that host.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracesamplerdown
      summary: '{{ .Labels.service_name }}: no readings from {{ .Labels.sampler }} on {{ .Labels.instance }}'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: min by (service_name, instance, sampler) (meshtrace_sampler_up)
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A < 1
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 10m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceSamplerDown
    uid: meshtrace-sampler-down
  - annotations:
      dashboard_url: http://127.0.0.1:3000/d/meshtrace-slow?var-service={{ .Labels.service_name | urlquery }}
      description: No metrics have arrived for {{ printf "%.0f" .Values.A.Value }} minutes. Until they do, no other alert can fire.
      lever: Check that the service runs, then the Collector or the scrape.
      runbook_url: http://127.0.0.1:9090/user/runbook.html#meshtracesilent
      summary: '{{ .Labels.service_name }}: meshtrace has stopped reporting'
    condition: FIRE
    data:
    - datasourceUid: meshtrace-prometheus
      model:
        expr: (time() - max by (service_name) (max_over_time(timestamp(meshtrace_info)[2h:1m]))) / 60
        instant: true
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: meshtrace-prometheus
      model:
        expr: count_over_time((group by (service_name) (meshtrace_info))[2h:1m])
        instant: true
        range: false
        refId: B
      refId: B
      relativeTimeRange:
        from: 600
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A > 10 && $B >= 30
        refId: FIRE
        type: math
      refId: FIRE
      relativeTimeRange:
        from: 600
        to: 0
    execErrState: Error
    for: 2m
    labels:
      severity: warning
    noDataState: OK
    title: MeshtraceSilent
    uid: meshtrace-silent
