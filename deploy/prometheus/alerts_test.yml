# For `promtool test rules`. In the end, each alert fires for the instances named "bad" alone.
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

  # Under any job name, an outage lasts until it ends, and a vanished target for an hour.
  - interval: 1m
    input_series:
      - series: 'up{job="rdma", instance="bad"}'
        values: 1 0x120
      - series: 'verbsd_build_info{job="rdma", instance="bad", version="1"}'
        values: 1 stale
      - series: 'up{job="rdma", instance="bad-vanished"}'
        values: 1x100 stale
      - series: 'verbsd_build_info{job="rdma", instance="bad-vanished", version="1"}'
        values: 1x100 stale
      - series: 'up{job="rdma", instance="good-retired"}'
        values: 1x30 stale
      - series: 'verbsd_build_info{job="rdma", instance="good-retired", version="1"}'
        values: 1x30 stale
      - series: 'up{job="rdma", instance="good"}'
        values: 1x10 0x10 1x100
      - series: 'verbsd_build_info{job="rdma", instance="good", version="1"}'
        values: 1x10 stale _x10 1x100
      - series: 'up{job="node", instance="good"}'
        values: 0x120
    alert_rule_test:
      - alertname: VerbsdDown
        eval_time: 2h
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, job: rdma}
            exp_annotations:
              summary: "verbsd does not answer: see `systemctl status verbsd`"
          - exp_labels: {instance: bad-vanished, severity: critical, job: rdma}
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
              summary: "Connections on d lost their peer: see `verbsctl doctor`"

  - interval: 1m
    input_series:
      - series: 'verbsd_incidents_total{instance="bad", device="d", kind="connection"}'
        values: 0x55 1x5
      - series: 'verbsd_incidents_total{instance="good", device="d", kind="connection"}'
        values: 0x45 1x15
      - series: 'verbsd_incidents_total{instance="good", device="d", kind="call"}'
        values: 0x55 1x5
    alert_rule_test:
      - alertname: VerbsdConnectionsFailing
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d, kind: connection}
            exp_annotations:
              summary: "Connections on d could not be made: see `verbsctl doctor`"

  - interval: 1m
    input_series:
      - series: 'verbsd_stalled_qps{instance="bad", device="d"}'
        values: 0x57 1x2
      - series: 'verbsd_stalled_qps{instance="good", device="d"}'
        values: 0x58 1 1
    alert_rule_test:
      - alertname: VerbsdQpsStalled
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d}
            exp_annotations:
              summary: "QPs on d make no progress: see `verbsctl doctor` and `verbsctl res qp`"

  - interval: 1m
    input_series:
      - series: 'verbsd_sent_pkts_total{instance="bad", device="d"}'
        values: 0+1000x60
      - series: 'verbsd_bulk_retransmitted_pkts_total{instance="bad", device="d"}'
        values: 0+60x60
      - series: 'verbsd_retransmitted_pkts_total{instance="bad", device="d"}'
        values: 0+40x60
      - series: 'verbsd_rnr_nak_retry_err_total{instance="bad", device="d"}'
        values: 0+1x60
      - series: 'verbsd_packet_seq_err_total{instance="bad", device="d"}'
        values: 0+5x60
      - series: 'verbsd_implied_nak_seq_err_total{instance="bad", device="d"}'
        values: 0x60
      - series: 'verbsd_local_ack_timeout_err_total{instance="bad", device="d"}'
        values: 0x60
      - series: 'verbsd_sent_pkts_total{instance="good-rnr", device="d"}'
        values: 0+1000x60
      - series: 'verbsd_bulk_retransmitted_pkts_total{instance="good-rnr", device="d"}'
        values: 0x60
      - series: 'verbsd_retransmitted_pkts_total{instance="good-rnr", device="d"}'
        values: 0+900x60
      - series: 'verbsd_rnr_nak_retry_err_total{instance="good-rnr", device="d"}'
        values: 0+5x60
      - series: 'verbsd_packet_seq_err_total{instance="good-rnr", device="d"}'
        values: 0+1x60
      - series: 'verbsd_implied_nak_seq_err_total{instance="good-rnr", device="d"}'
        values: 0x60
      - series: 'verbsd_local_ack_timeout_err_total{instance="good-rnr", device="d"}'
        values: 0x60
      - series: 'verbsd_sent_pkts_total{instance="good-few", device="d"}'
        values: 0+100x60
      - series: 'verbsd_bulk_retransmitted_pkts_total{instance="good-few", device="d"}'
        values: 0+5x60
      - series: 'verbsd_retransmitted_pkts_total{instance="good-few", device="d"}'
        values: 0+5x60
      - series: 'verbsd_rnr_nak_retry_err_total{instance="good-few", device="d"}'
        values: 0x60
      - series: 'verbsd_packet_seq_err_total{instance="good-few", device="d"}'
        values: 0+1x60
      - series: 'verbsd_implied_nak_seq_err_total{instance="good-few", device="d"}'
        values: 0x60
      - series: 'verbsd_local_ack_timeout_err_total{instance="good-few", device="d"}'
        values: 0x60
    alert_rule_test:
      - alertname: VerbsdRetransmitting
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d}
            exp_annotations:
              summary: "d sends 10% of its packets again: see `verbsctl doctor --peer ADDRESS`"

  - interval: 1m
    input_series:
      - series: 'verbsd_tcp_out_segs_total{instance="bad", device="d"}'
        values: 0+1000x60
      - series: 'verbsd_tcp_retrans_segs_total{instance="bad", device="d"}'
        values: 0+100x60
      - series: 'verbsd_tcp_out_segs_total{instance="good", device="d"}'
        values: 0+1000x60
      - series: 'verbsd_tcp_retrans_segs_total{instance="good", device="d"}'
        values: 0+40x60
      - series: 'verbsd_tcp_out_segs_total{instance="good-idle", device="d"}'
        values: 0x60
      - series: 'verbsd_tcp_retrans_segs_total{instance="good-idle", device="d"}'
        values: 0x60
      - series: 'verbsd_tcp_out_segs_total{instance="good-few", device="d"}'
        values: 0+100x60
      - series: 'verbsd_tcp_retrans_segs_total{instance="good-few", device="d"}'
        values: 0+10x60
      - series: 'verbsd_tcp_out_segs_total{instance="good-brief", device="d"}'
        values: 0+1000x60
      - series: 'verbsd_tcp_retrans_segs_total{instance="good-brief", device="d"}'
        values: 0x52 500+500x7
    alert_rule_test:
      - alertname: VerbsdRetransmitting
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d}
            exp_annotations:
              summary: "d sends 10% of its packets again: see `verbsctl doctor --peer ADDRESS`"

  - interval: 1m
    input_series:
      - series: 'verbsd_rcvd_pkts_total{instance="bad", device="d"}'
        values: 0+1000x60
      - series: 'verbsd_out_of_sequence_total{instance="bad", device="d"}'
        values: 0+20x60
      - series: 'verbsd_drops_total{instance="bad", device="d", reason="uc_broken_message"}'
        values: 0+80x60
      - series: 'verbsd_out_of_buffer_total{instance="bad", device="d"}'
        values: 0x60
      - series: 'verbsd_rcvd_pkts_total{instance="good-rnr", device="d"}'
        values: 0+1000x60
      - series: 'verbsd_out_of_sequence_total{instance="good-rnr", device="d"}'
        values: 0+900x60
      - series: 'verbsd_drops_total{instance="good-rnr", device="d", reason="uc_broken_message"}'
        values: 0x60
      - series: 'verbsd_out_of_buffer_total{instance="good-rnr", device="d"}'
        values: 0+5x60
      - series: 'verbsd_rcvd_pkts_total{instance="good-few", device="d"}'
        values: 0+100x60
      - series: 'verbsd_out_of_sequence_total{instance="good-few", device="d"}'
        values: 0+10x60
      - series: 'verbsd_drops_total{instance="good-few", device="d", reason="uc_broken_message"}'
        values: 0x60
      - series: 'verbsd_out_of_buffer_total{instance="good-few", device="d"}'
        values: 0x60
    alert_rule_test:
      - alertname: VerbsdMissingPackets
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d}
            exp_annotations:
              summary: "10% of the packets that reach d follow a lost one: see `verbsctl doctor --peer ADDRESS`"

  - interval: 1m
    input_series:
      - series: 'verbsd_drops_total{instance="bad", device="d", reason="no_neighbour"}'
        values: 0+100x60
      - series: 'verbsd_drops_total{instance="good", device="d", reason="no_neighbour"}'
        values: 0+10x60
      - series: 'verbsd_drops_total{instance="good", device="d", reason="unknown_qp"}'
        values: 0+100x60
    alert_rule_test:
      - alertname: VerbsdDropping
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, device: d, reason: no_neighbour}
            exp_annotations:
              summary: "d drops packets as no_neighbour: see `verbsctl doctor`"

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
