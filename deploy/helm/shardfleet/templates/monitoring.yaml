{{- $name := include "shardfleet.name" . }}
{{- $labels := include "shardfleet.labels" . | fromYaml | merge (deepCopy (.Values.monitoring.labels | default dict)) }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector: { matchLabels: {{ include "shardfleet.selector" . | fromYaml | toJson }} }
  podMetricsEndpoints:
    - port: http
      interval: 15s
      # The alerts and the dashboard know the job by this name.
      relabelings: [{ action: replace, targetLabel: job, replacement: shardfleet }]
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  shardfleet.json: {{ .Files.Get "files/grafana-dashboard.json" | toJson }}
{{- end }}
