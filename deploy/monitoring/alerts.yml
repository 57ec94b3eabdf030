# Prometheus alert rules for Net64. They take the scrape job to be named net64.
groups:
  - name: net64
    rules:
      - alert: Net64Down
        expr: up{job="net64"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The router on {{ $labels.instance }} does not answer
          description: See `journalctl -u net64`, and check its `metrics` address.

      - alert: Net64NotReady
        expr: net64_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The router on {{ $labels.instance }} has no address on a link that is up
          description: See `ip address`.

      - alert: Net64Restarting
        expr: changes(process_start_time_seconds{job="net64"}[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The router on {{ $labels.instance }} keeps restarting
          description: See `journalctl -u net64`.

      - alert: Net64WithoutXdp
        expr: net64_info{iface!="", backend!~"xdp.*"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The router on {{ $labels.instance }} has fallen back to {{ $labels.backend }}
          description: It is slower, and a flood competes with players. `net64 status` gives the reason.

      - alert: Net64FastPathFault
        expr: net64_fast_path_ok == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The fast path on {{ $labels.instance }} does not work as it should
          description: The router has fallen back, or all packets take the kernel's way. `net64 status` gives the cause.

      - alert: Net64ReloadFailed
        expr: net64_config_reload_ok == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The router on {{ $labels.instance }} refused its new settings
          description: It runs on the old ones, but may not start again. Run `net64 config --check` on the file.

      - alert: Net64NoNodes
        expr: net64_nodes{state="serving"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No node on {{ $labels.instance }} takes new sessions
          description: Remove this rule for match hosts that may stand empty.

      - alert: Net64NodeStalled
        expr: net64_node_info{state=~"stalled|awaited"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Process {{ $labels.pid }} on {{ $labels.instance }} is not reading port {{ $labels.port }}
          description: It is hung or stopped. Ending it lets its players join another node.

      - alert: Net64PortDown
        expr: net64_port_ready == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Port {{ $labels.port }} on {{ $labels.instance }} serves no newcomer
          description: Its server has died, hangs or is draining. Remove this rule if each match has a new port.

      - alert: Net64NodeSlow
        expr: histogram_quantile(0.99, rate(net64_node_wait_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Packets wait over 100 ms for the node in slot {{ $labels.slot }} on {{ $labels.instance }}
          description: A node that reads once a tick waits up to a tick. Raise the threshold if yours is longer.

      - alert: Net64NodesOverloaded
        expr: >-
          sum without (reason) (rate(net64_packets_dropped_total{reason=~"node_full|no_large_buffer|stale|over_share"}[2m]))
          / sum without (way) (rate(net64_packets_received_total[2m])) > 0.01
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Nodes on {{ $labels.instance }} lose {{ $value | humanizePercentage }} of packets
          description: They cannot keep up. `net64 top` shows which.

      - alert: Net64RouterOverloaded
        expr: >-
          sum without (reason) (rate(net64_packets_dropped_total{reason=~"queue_full|socket_full|loop_full"}[2m]))
          / sum without (way) (rate(net64_packets_received_total[2m])) > 0.001
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The router on {{ $labels.instance }} is behind, and loses packets
          description: Give it cores of its own with `pin`, or more queues and `loops`.

      - alert: Net64Flood
        expr: >-
          sum without (reason) (rate(net64_packets_dropped_total{reason=~"source_budget|total_budget|pending_full"}[2m]))
          / sum without (way) (rate(net64_packets_received_total[2m])) > 0.1
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: The guard on {{ $labels.instance }} turns away {{ $value | humanizePercentage }} of packets
          description: Joining is slower. `net64 deny` blocks a range.

      - alert: Net64SessionsNearLimit
        expr: sum without (state) (net64_sessions) / net64_max_sessions > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The session table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full
          description: Raise `max-sessions` and restart the router, or add a host.
