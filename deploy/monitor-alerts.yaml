# Prometheus rules for `harness monitor --listen`. See docs/production.md.
groups:
  - name: harness
    rules:
      # The monitor has waited for the growth to go on before it says this, so the rule need not wait again.
      - alert: MemoryLeak
        expr: harness_finding_bytes_per_second{verdict="leak"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} leaks {{ $value | humanize1024 }}B a second at {{ $labels.location }}"
          description: "Held by: {{ $labels.holder }}. The monitor's report.html has the stack and the advice."
      - alert: MemoryRunsOut
        expr: harness_time_left_seconds < 6 * 3600
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} reaches its memory limit in {{ $value | humanizeDuration }}"
      - alert: ProcessKilledForMemory
        expr: increase(harness_oom_kills_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The OOM killer has killed a process in {{ $labels.instance }}"
      - alert: MemoryMonitorStalled
        expr: time() - harness_report_timestamp_seconds > 900
        labels: {severity: info}
        annotations:
          summary: "The monitor of {{ $labels.instance }} has made no report for 15 minutes"
