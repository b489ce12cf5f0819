# Gives each shard a GPU of its own: docker compose -f compose.yaml -f compose.gpu.yaml up

x-cuda: &cuda
  image: shardfleet:0.1.0-cuda
  build: { target: cuda }
  environment:
    SHARDFLEET_DEVICE: cuda
    CUDA_MEMORY_FRACTION:

services:
  shard-1:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${GPU_1:-0}"], capabilities: [gpu] }]
  shard-2:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${GPU_2:-1}"], capabilities: [gpu] }]
