image:
  # No image is published: build deploy/Dockerfile, and push it to a registry of your own.
  repository: shardfleet
  # The default is the chart's appVersion. Groups with GPUs use this tag with -cuda after it.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each entry is a StatefulSet, and each of its pods is one shard group. Besides these three keys, an entry may
# override any key of `group`.
models:
  - # A hub id, or a folder under /data in `group.cache.existingClaim`
    id: HuggingFaceTB/SmolLM2-135M-Instruct
    # What clients call it. The default is the id.
    name: ""
    revision: ""

group:
  replicas: 2
  # NVIDIA GPUs in each group, with a shard on each. 0 is one shard on the CPU.
  gpus: 0
  # More flags of `shardfleet serve`, such as [--max-total-tokens, 8192]
  args: []
  # Budgets and threads follow the limits.
  resources:
    requests: { cpu: 2, memory: 4Gi }
    limits: { cpu: 2, memory: 4Gi }
  # The size of /dev/shm. NCCL needs 128Mi for each GPU.
  sharedMemory: 1Gi
  # How long downloading and loading may take before the pod is restarted
  startupSeconds: 3600
  # The same, for loading again after a shard has died
  recoverySeconds: 600
  # Downloaded weights and compiled kernels
  cache:
    # A claim for each pod, or else an emptyDir
    persistent: true
    size: 20Gi
    storageClass: ""
    # In place of either, one ReadWriteMany claim that all pods share, routers too
    existingClaim: ""
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # Waiting requests for each group
    targetQueueDepth: 4
    # An empty queue does not mean an idle group, and a new group is slow to come, so it shrinks slowly.
    scaleDownSeconds: 900
    # Empty makes a HorizontalPodAutoscaler, which needs prometheus-adapter. A Prometheus URL makes a KEDA ScaledObject.
    kedaPrometheusUrl: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

router:
  replicas: 2
  # More flags of `shardfleet router`, such as [--max-queue-time, 30]
  args: []
  resources:
    requests: { cpu: 500m, memory: 512Mi }
    limits: { memory: 2Gi }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# For routers and groups, such as HF_ENDPOINT or OTLP_ENDPOINT
env: {}

drain:
  # How long a stopping router goes on taking requests, while load balancers hear of it
  noticeSeconds: 5
  # How long open requests may then go on
  seconds: 90

# HTTP and gRPC share the port.
service:
  type: ClusterIP
  port: 80
  annotations: {}
  # Any router serves any conversation, so ClientIP is not needed.
  sessionAffinity: None

secrets:
  # Without any, whoever reaches the service can use it.
  apiKeys: []
  hfToken: ""
  # These two are generated at the first install, and then kept.
  clusterToken: ""
  redisPassword: ""
  # In place of all the above and of redis.url, a Secret of your own. It has cluster-token; a URL-safe redis-password, or
  # redis-url if Redis is not bundled; and, if you want them, api-key and hf-token.
  existingSecret: ""

# Mutual TLS between the pods. It does not cover Redis or the Service's port.
clusterTls:
  enabled: false
  certManager:
    # Such as { kind: ClusterIssuer, name: company }. Empty has cert-manager make a CA for this release alone.
    issuerRef: {}
    duration: 2160h
  # In place of cert-manager, a Secret of your own, with tls.crt, tls.key and ca.crt
  existingSecret: ""
  # A ConfigMap whose ca.crt is trusted in place of the Secret's. It may hold several CAs.
  caConfigMap: ""
  # A DNS name that every pod's certificate must have. With cert-manager the default is one made for this release.
  peerName: ""

redis:
  bundled: true
  # If not bundled: redis://[USER:PASSWORD@]HOST:PORT[/DB], rediss:// for TLS, or redis+sentinel://
  url: ""
  image: redis:7.4-alpine
  resources:
    requests: { cpu: 50m, memory: 64Mi }
    limits: { memory: 256Mi }
  nodeSelector: {}
  tolerations: []

disruptionBudget:
  enabled: true
  # Of the routers, and of each model's groups
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Peers, as in a NetworkPolicy, that may call the routers. Empty is everyone.
  clients: []
  # Peers that may scrape routers and groups
  monitoring:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar
  dashboard: false
  # For all three, such as the `release` that kube-prometheus-stack selects by
  labels: {}
