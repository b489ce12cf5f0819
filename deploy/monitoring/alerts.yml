# Prometheus alert rules. The thresholds for latency and queues suit chat: change them to your own targets.
groups:
  - name: shardfleet
    rules:
      - alert: ShardfleetRouterDown
        expr: up{job="shardfleet"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The router at {{ $labels.instance }} does not answer scrapes"
          description: Read its log. If it was the last one, nothing is being served.

      # A model whose shards have all left has no series of its own.
      - alert: ShardfleetNothingServed
        expr: max(shardfleet_ready) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No router can serve any model
          description: /health gives the cause.

      - alert: ShardfleetModelUnavailable
        expr: max by (model) (shardfleet_model_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No router can serve {{ $labels.model }}"
          description: /health and /v1/fleet give the cause.

      - alert: ShardfleetReplicaDown
        expr: max by (model, replica) (shardfleet_replica_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.model }} is not serving"
          description: /v1/fleet has its last failure.

      - alert: ShardfleetShardsRestarting
        expr: sum by (model) (increase(shardfleet_restarts_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "The shards of {{ $labels.model }} keep restarting"
          description: The failure reports in the log name the rank and the likely cause.

      - alert: ShardfleetRequestsFailing
        expr: >-
          sum by (model) (rate(shardfleet_requests_total{outcome=~"failed|unavailable"}[5m]))
          / sum by (model) (rate(shardfleet_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests to {{ or $labels.model "models that are not up" }} fail'
          description: /v1/fleet has the state of each model and replica.

      - alert: ShardfleetOverloaded
        expr: >-
          sum by (model) (rate(shardfleet_requests_total{outcome="overloaded"}[5m]))
          / sum by (model) (rate(shardfleet_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} get 429"
          description: Add replicas, or raise --max-concurrent-requests.

      - alert: ShardfleetQueueLong
        expr: sum by (model, replica) (shardfleet_queue_depth) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sequences wait for replica {{ $labels.replica }} of {{ $labels.model }}"
          description: Add replicas.

      - alert: ShardfleetFirstTokenSlow
        expr: histogram_quantile(0.95, sum by (le, model) (rate(shardfleet_request_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty to {{ $labels.model }} waits {{ $value | humanizeDuration }} for its first token"
          description: If the time is spent in the queue, add replicas. Otherwise prompts are long for the hardware.

      - alert: ShardfleetPreempting
        expr: sum by (model, replica) (rate(shardfleet_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.model }} keeps running out of KV cache"
          description: Raise --max-batch-total-tokens, lower --max-batch-size, or add replicas.

      - alert: ShardfleetRedisDown
        expr: shardfleet_redis_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The router at {{ $labels.instance }} cannot reach Redis"
          description: Serving goes on, but no replica can join or change router.
