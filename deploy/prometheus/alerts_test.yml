# For `promtool test rules`. After an hour, each alert fires for the instance "bad" alone.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="verbsd", instance="bad"}'
        values: 1 0x60
      - series: 'up{job="verbsd", instance="good"}'
        values: 1x58 0 0
    alert_rule_test:
      - alertname: VerbsdDown
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, job: verbsd}
            exp_annotations:
              summary: "verbsd does not answer: see `systemctl status verbsd`"

  - interval: 1m
    input_series:
      - series: 'verbsd_start_time_seconds{instance="bad"}'
        values: 1x50 2 3 4x9
      - series: 'verbsd_start_time_seconds{instance="good"}'
        values: 1x50 2x10
    alert_rule_test:
      - alertname: VerbsdRestarting
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "verbsd keeps restarting, which ends every connection: see `journalctl -u verbsd`"

  - interval: 1m
    input_series:
      - series: 'verbsd_port_up{instance="bad", device="d"}'
        values: 0x60
      - series: 'verbsd_port_up{instance="good", device="d"}'
        values: 1x60
    alert_rule_test:
      - alertname: VerbsdPortDown
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, device: d}
            exp_annotations:
              summary: "d is down: see `ip link`"

  - interval: 1m
    input_series:
      - series: 'verbsd_devices_awaited{instance="bad"}'
        values: 2x60
      - series: 'verbsd_devices_awaited{instance="good"}'
        values: 2 0x60
    alert_rule_test:
      - alertname: VerbsdDeviceMissing
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "A configured device is not served: see `verbsctl doctor`"

  - interval: 1m
    input_series:
      - series: 'verbsd_config_last_reload_successful{instance="bad"}'
        values: 1 0x60
      - series: 'verbsd_config_last_reload_successful{instance="good"}'
        values: 0 1x60
    alert_rule_test:
      - alertname: VerbsdBadConfig
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "The config file was refused, so a restart would fail: see `verbsctl doctor`"

  - interval: 1m
    input_series:
      - series: 'verbsd_connections_lost_total{instance="bad", device="d"}'
        values: 0x55 1x5
      - series: 'verbsd_req_transport_retries_exceeded_total{instance="good", device="d"}'
        values: 0 3x60
    alert_rule_test:
      - alertname: VerbsdPeersLost
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d}
            exp_annotations:
              summary: "Connections on d lost their peer: the log names it"

  - interval: 1m
    input_series:
      - series: 'verbsd_sent_pkts_total{instance="bad", device="d"}'
        values: 0+1000x60
      - series: 'verbsd_retransmitted_pkts_total{instance="bad", device="d"}'
        values: 0+100x60
      - series: 'verbsd_sent_pkts_total{instance="good", device="d"}'
        values: 0x60
      - series: 'verbsd_retransmitted_pkts_total{instance="good", device="d"}'
        values: 0x60
    alert_rule_test:
      - alertname: VerbsdRetransmitting
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d}
            exp_annotations:
              summary: "d sends 10% of its packets again"

  - interval: 1m
    input_series:
      - series: 'verbsd_drops_total{instance="bad", device="d", reason="bad_icrc"}'
        values: 0+1x60
      - series: 'verbsd_drops_total{instance="good", device="d", reason="unknown_qp"}'
        values: 0+1x60
    alert_rule_test:
      - alertname: VerbsdCorruptData
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d, reason: bad_icrc}
            exp_annotations:
              summary: "Packets reach d changed: look for NAT or a bad link"

  - interval: 1m
    input_series:
      - series: 'verbsd_drops_total{instance="bad", device="d", reason="rx_ring_full"}'
        values: 0+6000x60
      - series: 'verbsd_drops_total{instance="good", device="d", reason="rx_ring_full"}'
        values: 0+6x60
    alert_rule_test:
      - alertname: VerbsdOverrun
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d, reason: rx_ring_full}
            exp_annotations:
              summary: "d drops packets for want of room: rx_ring_full"

  - interval: 1m
    input_series:
      - series: 'verbsd_worker_busy_seconds_total{instance="bad", worker="0"}'
        values: 0+59x60
      - series: 'verbsd_worker_busy_seconds_total{instance="good", worker="0"}'
        values: 0+30x60
    alert_rule_test:
      - alertname: VerbsdWorkerSaturated
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: info, worker: "0"}
            exp_annotations:
              summary: "Worker 0 has no time to spare: consider more workers"

  - interval: 1m
    input_series:
      - series: 'verbsd_resource_used{instance="bad", resource="qps", scope="overall"}'
        values: 90x60
      - series: 'verbsd_resource_limit{instance="bad", resource="qps", scope="overall"}'
        values: 100x60
      - series: 'verbsd_resource_used{instance="good", resource="qps", scope="overall"}'
        values: 10x60
      - series: 'verbsd_resource_limit{instance="good", resource="qps", scope="overall"}'
        values: 100x60
    alert_rule_test:
      - alertname: VerbsdNearLimit
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, resource: qps, scope: overall}
            exp_annotations:
              summary: "limits.overall.qps is nearly reached: see `verbsctl res`"

  - interval: 1m
    input_series:
      - series: 'verbsd_resource_refusals_total{instance="bad", resource="qps"}'
        values: 0x55 1x5
      - series: 'verbsd_resource_refusals_total{instance="good", resource="qps"}'
        values: 0 1x60
    alert_rule_test:
      - alertname: VerbsdRefusing
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, resource: qps}
            exp_annotations:
              summary: "A limit on qps has refused a program: the log names the user"
