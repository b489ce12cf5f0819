# A whole fleet on one host. It reads its secrets and settings from .env: see docs/deploy.md.
name: shardfleet

x-environment: &environment
  SHARDFLEET_CLUSTER_TOKEN: ${CLUSTER_TOKEN:?set CLUSTER_TOKEN in .env}
  SHARDFLEET_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD in .env, to letters and digits}@redis:6379
  # A variable with no value is passed on only if it is set.
  HF_ENDPOINT:
  HF_TOKEN:
  LOG_LEVEL:

x-model: &model
  MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}
  REVISION:

x-service: &service
  image: shardfleet:0.1.0
  build: { context: ../.., dockerfile: deploy/Dockerfile, target: cpu }
  pull_policy: never
  restart: unless-stopped
  # Open requests get 90 s.
  stop_grace_period: 100s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["models:/data"]

x-router: &router
  <<: *service
  environment:
    <<: *environment
    SHARDFLEET_TOKENIZER_URL: tokenizer:4100
    SHARDFLEET_PEER_LISTEN: 0.0.0.0:3100
    API_KEY:
    OTLP_ENDPOINT:
  # Routers need these while they drain, and Compose stops a service before those that it depends on.
  depends_on: [redis, tokenizer, shard-1, shard-2]
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://localhost:3000/health"]
    interval: 5s
    start_period: 30m

x-shard: &shard
  <<: *service
  environment:
    <<: [*environment, *model]
    SHARDFLEET_LISTEN: 0.0.0.0:4000
    # Left alone, each shard would take every core.
    SHARDFLEET_THREADS: ${THREADS:-2}
    MAX_TOTAL_TOKENS:
    MAX_BATCH_TOTAL_TOKENS:
    QUANTIZE:
    SPECULATE:
  shm_size: 1g
  depends_on: [redis]

services:
  balancer:
    image: nginx:1.28-alpine
    restart: unless-stopped
    stop_grace_period: 100s
    ports: ["${PUBLISH_ON:-127.0.0.1}:3000:8080", "${PUBLISH_ON:-127.0.0.1}:3001:8081"]
    volumes: ["../nginx/shardfleet.conf:/etc/nginx/conf.d/default.conf:ro"]
    # nginx looks the routers up only when it starts.
    depends_on:
      router-1: { condition: service_started, restart: true }
      router-2: { condition: service_started, restart: true }

  router-1:
    <<: *router
    command: [router, --hostname, 0.0.0.0, --port, "3000", --advertise, router-1]
  router-2:
    <<: *router
    command: [router, --hostname, 0.0.0.0, --port, "3000", --advertise, router-2]

  tokenizer:
    <<: *service
    command: [tokenizer, --listen, "0.0.0.0:4100"]
    environment:
      <<: [*environment, *model]

  shard-1:
    <<: *shard
    command: [shard, --advertise, shard-1]
  shard-2:
    <<: *shard
    command: [shard, --advertise, shard-2]

  redis:
    image: redis:7.4-alpine
    restart: unless-stopped
    # Heartbeats rebuild every key, so nothing is saved.
    command: [redis-server, --bind, 0.0.0.0, --save, "", --requirepass, "${REDIS_PASSWORD}"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus, "--web.listen-address=0.0.0.0:9090"]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    ports: ["127.0.0.1:3030:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD in .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/shardfleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/shardfleet.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/shardfleet.yml:ro
      - ../monitoring/grafana-dashboard.json:/etc/grafana/dashboards/shardfleet.json:ro
      - grafana:/var/lib/grafana

volumes:
  models:
  prometheus:
  grafana:
