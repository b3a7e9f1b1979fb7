# Has the Prometheus Operator scrape the DaemonSet, under the job name that the alerts expect.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: verbsd
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: verbsd}
  podMetricsEndpoints:
    - port: metrics
