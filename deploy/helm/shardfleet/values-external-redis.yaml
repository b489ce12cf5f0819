# The Secret has cluster-token and redis-url.
redis:
  bundled: false

secrets:
  existingSecret: shardfleet-secrets
