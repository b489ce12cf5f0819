{{/* Short enough that a model's name, and a StatefulSet's revision hash, fit after it in a label. */}}
{{- define "shardfleet.name" -}}
{{- $name := contains "shardfleet" .Release.Name | ternary .Release.Name (printf "%s-shardfleet" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 24 -}}
{{ $name | trunc 19 | trimSuffix "-" }}-{{ sha256sum .Release.Name | trunc 4 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end -}}

{{- define "shardfleet.selector" -}}
app.kubernetes.io/name: shardfleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "shardfleet.labels" -}}
{{ include "shardfleet.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "shardfleet.secret" -}}
{{ .Values.secrets.existingSecret | default (include "shardfleet.name" .) }}
{{- end -}}

{{- define "shardfleet.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* Each model's settings over those of `group`, with `name`, `object` and `selector` filled in, as JSON. */}}
{{- define "shardfleet.groups" -}}
{{- $groups := list -}}
{{- $seen := dict -}}
{{- range .Values.models -}}
{{- $group := mergeOverwrite (deepCopy $.Values.group) (deepCopy .) -}}
{{- $name := .name | default .id -}}
{{- if hasKey $seen $name }}{{ fail (printf "two models are called %q: give one another `name`" $name) }}{{ end -}}
{{- $_ := set $seen $name true -}}
{{- $key := regexReplaceAll "[^a-z0-9]+" (base $name | lower) "-" | trunc 22 | trimAll "-" -}}
{{- if or (ne $key $name) (eq $key "router") }}{{ $key = printf "%s-%s" $key (sha256sum $name | trunc 4) | trimPrefix "-" }}{{ end -}}
{{- $selector := include "shardfleet.selector" $ | fromYaml | merge (dict "app.kubernetes.io/component" "group" "shardfleet/model" $key) -}}
{{- $_ = set $group "name" $name -}}
{{- $_ = set $group "selector" $selector -}}
{{- $_ = set $group "object" (printf "%s-%s" (include "shardfleet.name" $) $key) -}}
{{- $groups = append $groups $group -}}
{{- end -}}
{{ toJson $groups }}
{{- end -}}

{{/*
A user's value as a quoted argument or variable. Helm would print a million as 1e+06, and Kubernetes would expand $(NAME).
*/}}
{{- define "shardfleet.word" -}}
{{ kindIs "string" . | ternary . (toJson .) | replace "$" "$$" | toJson }}
{{- end -}}

{{- define "shardfleet.args" -}}
- --hostname=0.0.0.0
- --port=3000
- --peer-listen=0.0.0.0:3100
- --advertise=$(POD_IP)
- --redis-prefix={{ .Release.Namespace }}.{{ .Release.Name }}
- --graceful-termination-timeout={{ int .Values.drain.seconds }}
{{- if (.Values.clusterTls).enabled }}
- --cluster-cert=/etc/cluster-tls/tls.crt
- --cluster-key=/etc/cluster-tls/tls.key
- --cluster-ca=/etc/cluster-tls/ca.crt
{{- with include "shardfleet.peerName" . }}
- --cluster-peer-name={{ . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* An issuer may sign for others too, so with cert-manager there is always a name to check. */}}
{{- define "shardfleet.peerName" -}}
{{- $own := printf "%s.%s.shardfleet.internal" (include "shardfleet.name" .) .Release.Namespace -}}
{{ .Values.clusterTls.peerName | default (empty .Values.clusterTls.existingSecret | ternary $own "") }}
{{- end -}}

{{/* A whole volume, since files that are mounted by subPath are never renewed. */}}
{{- define "shardfleet.tlsMount" -}}
- { name: cluster-tls, mountPath: /etc/cluster-tls, readOnly: true }
{{- end -}}

{{/* Each key is named, so that a missing one is reported on the pod before it starts. */}}
{{- define "shardfleet.tlsVolume" -}}
{{- $tls := .Values.clusterTls -}}
- name: cluster-tls
  projected:
    # 0440: the pod's fsGroup may read the key.
    defaultMode: 288
    sources:
      - secret:
          name: {{ $tls.existingSecret | default (printf "%s-cluster-tls" (include "shardfleet.name" .)) | quote }}
          items:
            - { key: tls.crt, path: tls.crt }
            - { key: tls.key, path: tls.key }
      {{- with $tls.caConfigMap }}
      - configMap:
          name: {{ quote . }}
          items:
      {{- end }}
            - { key: ca.crt, path: ca.crt }
{{- end -}}

{{- define "shardfleet.env" -}}
{{- $secret := include "shardfleet.secret" . | quote -}}
- name: POD_IP
  valueFrom: { fieldRef: { fieldPath: status.podIP } }
- name: SHARDFLEET_CLUSTER_TOKEN
  valueFrom: { secretKeyRef: { name: {{ $secret }}, key: cluster-token } }
- name: API_KEY
  valueFrom: { secretKeyRef: { name: {{ $secret }}, key: api-key, optional: true } }
- name: HF_TOKEN
  valueFrom: { secretKeyRef: { name: {{ $secret }}, key: hf-token, optional: true } }
{{- if .Values.redis.bundled }}
- name: REDIS_PASSWORD
  valueFrom: { secretKeyRef: { name: {{ $secret }}, key: redis-password } }
- name: SHARDFLEET_REDIS_URL
  value: redis://:$(REDIS_PASSWORD)@{{ include "shardfleet.name" . }}-redis:6379
{{- else }}
- name: SHARDFLEET_REDIS_URL
  valueFrom: { secretKeyRef: { name: {{ $secret }}, key: redis-url } }
{{- end }}
{{- if not (hasKey (.Values.env | default dict) "JSON_OUTPUT") }}
- { name: JSON_OUTPUT, value: "true" }
{{- end }}
{{- range $name, $value := .Values.env }}
- { name: {{ $name | quote }}, value: {{ include "shardfleet.word" $value }} }
{{- end }}
{{- end -}}

{{/* Pods read their secrets only when they start. */}}
{{- define "shardfleet.checksum" -}}
checksum/secrets: {{ list .Values.secrets .Values.redis.url | toJson | sha256sum | quote }}
{{- end -}}

{{- define "shardfleet.pod" -}}
automountServiceAccountToken: false
# Service links would set variables, such as SHARDFLEET_PORT and REDIS_PORT, that mean something else here.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "shardfleet.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end -}}

{{- define "shardfleet.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: { matchLabels: {{ toJson . }} }
{{- end -}}

{{- define "shardfleet.budget" -}}
{{- if .root.Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  labels: {{- include "shardfleet.labels" .root | nindent 4 }}
spec:
  maxUnavailable: {{ .root.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: { matchLabels: {{ toJson .selector }} }
{{- end }}
{{- end -}}
