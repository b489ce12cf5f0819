{{- $name := include "shardfleet.name" . }}
{{- $router := .Values.router }}
{{- $selector := include "shardfleet.selector" . | fromYaml | merge (dict "app.kubernetes.io/component" "router") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
spec:
  replicas: {{ $router.replicas }}
  # A router is ready only once some model is.
  progressDeadlineSeconds: {{ add .Values.group.startupSeconds 600 }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector: { matchLabels: {{ toJson $selector }} }
  template:
    metadata:
      labels: {{ toJson $selector }}
      annotations: {{ include "shardfleet.checksum" . | fromYaml | merge (deepCopy ($router.podAnnotations | default dict)) | toJson }}
    spec:
      {{- include "shardfleet.pod" . | nindent 6 }}
      {{- include "shardfleet.spread" $selector | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drain.noticeSeconds .Values.drain.seconds 10 }}
      nodeSelector: {{ toJson $router.nodeSelector }}
      tolerations: {{ toJson $router.tolerations }}
      affinity: {{ toJson $router.affinity }}
      containers:
        - name: router
          image: {{ include "shardfleet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - router
            {{- include "shardfleet.args" . | nindent 12 }}
            {{- range $router.args }}
            - {{ include "shardfleet.word" . }}
            {{- end }}
          env: {{- include "shardfleet.env" . | nindent 12 }}
          ports:
            - { name: http, containerPort: 3000 }
            - { name: peer, containerPort: 3100 }
          readinessProbe: { httpGet: { path: /health, port: http }, periodSeconds: 2, timeoutSeconds: 2 }
          livenessProbe: { httpGet: { path: /livez, port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          lifecycle:
            preStop: { exec: { command: [sleep, {{ .Values.drain.noticeSeconds | quote }}] } }
          resources: {{ toJson $router.resources }}
          {{- include "shardfleet.confined" . | nindent 10 }}
          volumeMounts:
            - { name: cache, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            {{- if (.Values.clusterTls).enabled }}
            {{- include "shardfleet.tlsMount" . | nindent 12 }}
            {{- end }}
      volumes:
        {{- if (.Values.clusterTls).enabled }}
        {{- include "shardfleet.tlsVolume" . | nindent 8 }}
        {{- end }}
        - { name: tmp, emptyDir: {} }
        {{- with .Values.group.cache.existingClaim }}
        - { name: cache, persistentVolumeClaim: { claimName: {{ quote . }} } }
        {{- else }}
        - { name: cache, emptyDir: {} }
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "shardfleet.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector: {{ toJson $selector }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
{{- include "shardfleet.budget" (dict "root" . "name" (printf "%s-router" $name) "selector" $selector) }}
