global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: shardfleet
    static_configs:
      - targets: ["router-1:3000", "router-2:3000"]
