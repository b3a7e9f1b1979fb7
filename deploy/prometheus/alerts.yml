# Alerts for verbsd. VerbsdDown expects the scrape job to be named verbsd.
groups:
  - name: verbsd
    rules:
      - alert: VerbsdDown
        expr: up{job="verbsd"} == 0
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
          summary: "Connections on {{ $labels.device }} lost their peer: the log names it"

      - alert: VerbsdRetransmitting
        expr: rate(verbsd_retransmitted_pkts_total[5m]) / rate(verbsd_sent_pkts_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} sends {{ $value | humanizePercentage }} of its packets again"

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
