{{- $given := .Values.secrets }}
{{- if $given.existingSecret }}
{{- if or $given.apiKeys $given.hfToken $given.clusterToken $given.redisPassword .Values.redis.url }}
{{- fail "with secrets.existingSecret, the other secrets and redis.url would be ignored: put them in that Secret" }}
{{- end }}
{{- else }}
{{- $name := include "shardfleet.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
data:
  cluster-token: {{ $given.clusterToken | default "" | b64enc | default (get $kept "cluster-token") | default (randAlphaNum 40 | b64enc) | quote }}
  {{- if .Values.redis.bundled }}
  redis-password: {{ $given.redisPassword | default "" | b64enc | default (get $kept "redis-password") | default (randAlphaNum 40 | b64enc) | quote }}
  {{- else }}
  redis-url: {{ required "without the bundled Redis, set redis.url or secrets.existingSecret" .Values.redis.url | b64enc | quote }}
  {{- end }}
  {{- with $given.apiKeys }}
  api-key: {{ join "," . | b64enc | quote }}
  {{- end }}
  {{- with $given.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
