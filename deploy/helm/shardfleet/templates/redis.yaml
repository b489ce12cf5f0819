{{- if .Values.redis.bundled }}
{{- if .Values.redis.url }}{{ fail "redis.url is for a Redis of your own: also set redis.bundled to false" }}{{ end }}
{{- $name := include "shardfleet.name" . }}
{{- $selector := include "shardfleet.selector" . | fromYaml | merge (dict "app.kubernetes.io/component" "redis") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-redis
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
spec:
  replicas: 1
  # Two at once would split the fleet. Serving goes on without one, and heartbeats rebuild every key.
  strategy: { type: Recreate }
  selector: { matchLabels: {{ toJson $selector }} }
  template:
    metadata:
      labels: {{ toJson $selector }}
      annotations:
        checksum/password: {{ .Values.secrets.redisPassword | default "" | sha256sum | quote }}
    spec:
      {{- include "shardfleet.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.redis.nodeSelector }}
      tolerations: {{ toJson .Values.redis.tolerations }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server, --bind, 0.0.0.0, --save, "", --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: {{ include "shardfleet.secret" . | quote }}, key: redis-password } }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe: { tcpSocket: { port: redis }, periodSeconds: 2 }
          livenessProbe: { tcpSocket: { port: redis } }
          resources: {{ toJson .Values.redis.resources }}
          {{- include "shardfleet.confined" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-redis
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - { name: redis, port: 6379, targetPort: redis }
{{- end }}
