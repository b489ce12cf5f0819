{{- if .Values.networkPolicy.enabled }}
{{- $name := include "shardfleet.name" . }}
{{- $selector := include "shardfleet.selector" . | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
spec:
  podSelector: { matchLabels: {{ toJson $selector }} }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: { matchLabels: {{ toJson $selector }} } }]
      ports: [{ port: 3100 }, { port: 6379 }]
    {{- with .Values.networkPolicy.monitoring }}
    - from: {{ toJson . }}
      ports: [{ port: 3000 }]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-clients
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
spec:
  podSelector: { matchLabels: {{ merge (dict "app.kubernetes.io/component" "router") $selector | toJson }} }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 3000 }]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
