apiVersion: 1
providers:
  - name: shardfleet
    type: file
    options: { path: /etc/grafana/dashboards }
