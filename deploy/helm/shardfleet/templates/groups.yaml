{{- /*
A group is one container, because NCCL is fastest among GPUs that one container can see. In it `serve` supervises the
shards and schedules them, and the routers forward to it.
*/}}
{{- range $group := include "shardfleet.groups" . | fromJsonArray }}
{{- $resources := $group.resources | default dict }}
{{- $tolerations := $group.tolerations | default list }}
{{- if $group.gpus }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" $group.gpus)) }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- if and (hasPrefix "/" $group.id) (not $.Values.group.cache.existingClaim) }}
{{- fail (printf "routers must read the folder %s too: put it in a claim, and set group.cache.existingClaim" $group.id) }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $group.object }}
  labels: {{- include "shardfleet.labels" $ | nindent 4 }}
spec:
  {{- if not $group.autoscaling.enabled }}
  replicas: {{ $group.replicas }}
  {{- end }}
  # Pods advertise their addresses, so no Service of this name is needed.
  serviceName: {{ $group.object }}
  podManagementPolicy: Parallel
  # Time for the routers to find a new group before the next old one drains
  minReadySeconds: 10
  selector: { matchLabels: {{ toJson $group.selector }} }
  template:
    metadata:
      labels: {{ toJson $group.selector }}
      annotations: {{ include "shardfleet.checksum" $ | fromYaml | merge (deepCopy ($group.podAnnotations | default dict)) | toJson }}
    spec:
      {{- include "shardfleet.pod" $ | nindent 6 }}
      {{- include "shardfleet.spread" $group.selector | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.drain.seconds 10 }}
      {{- with $group.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $group.nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      affinity: {{ toJson $group.affinity }}
      containers:
        - name: group
          image: "{{ include "shardfleet.image" $ }}{{ if $group.gpus }}-cuda{{ end }}"
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - serve
            - {{ include "shardfleet.word" (printf "--model-id=%s" $group.id) }}
            - {{ include "shardfleet.word" (printf "--served-model-name=%s" $group.name) }}
            {{- with $group.revision }}
            - {{ include "shardfleet.word" (printf "--revision=%s" .) }}
            {{- end }}
            {{- if $group.gpus }}
            - --device=cuda
            - --num-shard={{ $group.gpus }}
            {{- else }}
            - --device=cpu
            {{- end }}
            {{- include "shardfleet.args" $ | nindent 12 }}
            {{- range $group.args }}
            - {{ include "shardfleet.word" . }}
            {{- end }}
          env: {{- include "shardfleet.env" $ | nindent 12 }}
          ports:
            - { name: http, containerPort: 3000 }
            - { name: peer, containerPort: 3100 }
          startupProbe:
            httpGet: { path: "/health?local", port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $group.startupSeconds 4) 5 }}
          readinessProbe: { httpGet: { path: "/health?local", port: http }, periodSeconds: 5, timeoutSeconds: 5 }
          # Not /livez: in a fleet, `serve` stays up after it has given up on its shards.
          livenessProbe:
            httpGet: { path: "/health?local", port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div (add $group.recoverySeconds 9) 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $resources }}
          {{- include "shardfleet.confined" $ | nindent 10 }}
          volumeMounts:
            - { name: cache, mountPath: /data }
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            {{- if ($.Values.clusterTls).enabled }}
            {{- include "shardfleet.tlsMount" $ | nindent 12 }}
            {{- end }}
      volumes:
        {{- if ($.Values.clusterTls).enabled }}
        {{- include "shardfleet.tlsVolume" $ | nindent 8 }}
        {{- end }}
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ $group.sharedMemory }} } }
        - { name: tmp, emptyDir: {} }
  {{- if $group.cache.existingClaim }}
        - { name: cache, persistentVolumeClaim: { claimName: {{ quote $group.cache.existingClaim }} } }
  {{- else if not $group.cache.persistent }}
        - { name: cache, emptyDir: { sizeLimit: {{ $group.cache.size }} } }
  {{- else }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: { name: cache }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $group.cache.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: { requests: { storage: {{ $group.cache.size }} } }
  {{- end }}
{{- include "shardfleet.budget" (dict "root" $ "name" $group.object "selector" $group.selector) }}
{{- end }}
