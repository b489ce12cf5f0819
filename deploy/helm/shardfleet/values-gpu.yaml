# A 7B model on two GPUs a group, scaled by its queue.
models:
  - id: Qwen/Qwen2.5-7B-Instruct

group:
  gpus: 2
  resources:
    requests: { cpu: 4, memory: 24Gi }
    limits: { cpu: null, memory: 24Gi }
  cache: { size: 100Gi }
  autoscaling: { enabled: true, minReplicas: 2 }
