apiVersion: v2
name: shardfleet
description: "A language-model server: routers in front of shard groups on CPUs or GPUs"
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
