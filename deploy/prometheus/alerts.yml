# Alerts for verbsd.
groups:
  - name: verbsd
    rules:
      # A target is a daemon if it has lately answered as one, or if its job is named verbsd. ALERTS
      # keeps that known through a long outage. The last part finds a target that has vanished.
      - alert: VerbsdDown
        expr: >-
          up{job=~"(.*/)?verbsd"} == 0
          or (up == 0 and on (job, instance)
              (last_over_time(verbsd_build_info[1h]) or ALERTS{alertname="VerbsdDown"}))
          or (group without (version) (last_over_time(verbsd_build_info[1h]))
              unless on (job, instance) up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "verbsd does not answer: see `systemctl status verbsd`"

      - alert: VerbsdRestarting
        expr: changes(verbsd_start_time_seconds[30m]) > 2
        labels: {severity: critical}
        annotations:
          summary: "verbsd keeps restarting, which ends every connection: see `journalctl -u verbsd`"

      - alert: VerbsdPortDown
        expr: verbsd_port_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} is down: see `ip link`"

      - alert: VerbsdDeviceMissing
        expr: verbsd_devices_awaited > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A configured device is not served: see `verbsctl doctor`"

      - alert: VerbsdBadConfig
        expr: verbsd_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The config file was refused, so a restart would fail: see `verbsctl doctor`"

      - alert: VerbsdPeersLost
        expr: >-
          increase(verbsd_req_transport_retries_exceeded_total[10m]) > 0
          or increase(verbsd_connections_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Connections on {{ $labels.device }} lost their peer: see `verbsctl doctor`"

      - alert: VerbsdConnectionsFailing
        expr: increase(verbsd_incidents_total{kind="connection"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Connections on {{ $labels.device }} could not be made: see `verbsctl doctor`"

      - alert: VerbsdQpsStalled
        expr: verbsd_stalled_qps > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "QPs on {{ $labels.device }} make no progress: see `verbsctl doctor` and `verbsctl res qp`"

      # No packet is in both of RoCE's counters. Go-back-N also follows an RNR NAK, which is no loss,
      # so it is left out while those are its main cause.
      - alert: VerbsdRetransmitting
        expr: >-
          (
            increase(verbsd_bulk_retransmitted_pkts_total[5m])
            + increase(verbsd_retransmitted_pkts_total[5m]) * (
              increase(verbsd_rnr_nak_retry_err_total[5m]) <= bool
                increase(verbsd_packet_seq_err_total[5m])
                + increase(verbsd_implied_nak_seq_err_total[5m])
                + increase(verbsd_local_ack_timeout_err_total[5m])
            ) > 100
          ) / increase(verbsd_sent_pkts_total[5m]) > 0.05
          or (increase(verbsd_tcp_retrans_segs_total[5m]) > 100)
            / increase(verbsd_tcp_out_segs_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} sends {{ $value | humanizePercentage }} of its packets again: see `verbsctl doctor --peer ADDRESS`"

      # Only the receiver can tell of loss on UC, or from a sender that is not verbsd. Both counters
      # also take in the packets behind a message that found no receive, so those silence the rule.
      - alert: VerbsdMissingPackets
        expr: >-
          (
            increase(verbsd_out_of_sequence_total[5m])
            + ignoring (reason) increase(verbsd_drops_total{reason="uc_broken_message"}[5m]) > 100
          ) / increase(verbsd_rcvd_pkts_total[5m]) > 0.05
          unless increase(verbsd_out_of_buffer_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the packets that reach {{ $labels.device }} follow a lost one: see `verbsctl doctor --peer ADDRESS`"

      # Nothing else reports a datagram that is dropped. Other reasons are left out, because they
      # are usual while connections start and end.
      - alert: VerbsdDropping
        expr: >-
          increase(verbsd_drops_total{reason=~"tx_failed|no_neighbour|bad_pkey|bad_qkey|short_receive"}[5m])
          > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} drops packets as {{ $labels.reason }}: see `verbsctl doctor`"

      - alert: VerbsdCorruptData
        expr: >-
          increase(verbsd_drops_total{reason=~"bad_icrc|tcp_checksum"}[10m]) > 0
          or increase(verbsd_terminates_sent_total{reason="mpa_crc"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Packets reach {{ $labels.device }} changed: look for NAT or a bad link"

      - alert: VerbsdOverrun
        expr: rate(verbsd_drops_total{reason=~"rx_ring_full|no_buffer|queue_full"}[5m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} drops packets for want of room: {{ $labels.reason }}"

      - alert: VerbsdWorkerSaturated
        expr: rate(verbsd_worker_busy_seconds_total[5m]) > 0.9
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Worker {{ $labels.worker }} has no time to spare: consider more workers"

      - alert: VerbsdNearLimit
        expr: verbsd_resource_used / verbsd_resource_limit > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "limits.{{ $labels.scope }}.{{ $labels.resource }} is nearly reached: see `verbsctl res`"

      - alert: VerbsdRefusing
        expr: increase(verbsd_resource_refusals_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A limit on {{ $labels.resource }} has refused a program: the log names the user"
