# A daemon on each node, which serves the node's own interface. client.yaml shows a pod that uses it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: verbsd
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: verbsd}
  # A new daemon ends every connection on its node, so delete its pod when the node is drained.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: verbsd}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 0  # Root owns the directories that the kubelet makes for a hostPath.
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The shim must be of the same build as the daemon, so pods take it from the node.
        - name: install
          image: &image verbsd
          imagePullPolicy: IfNotPresent
          # Running programs have the old files mapped, and would crash if those were overwritten.
          command: [cp, -R, --remove-destination, /opt/verbsd/., /node]
          securityContext: &locked-down
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}  # Before Linux 5.7, add NET_RAW.
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: bundle, mountPath: /node}
      containers:
        - name: verbsd
          image: *image
          imagePullPolicy: IfNotPresent
          command: [verbsd, --netdev, eth0, --metrics, "$(NODE_IP):9791"]
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: metrics, containerPort: 9791}
          readinessProbe:
            exec: {command: [verbsctl, counters, roce_eth0]}
          # A CPU limit would stall every connection whenever it throttled the worker.
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext: *locked-down
          volumeMounts:
            - {name: runtime, mountPath: /run/verbsd}
      volumes:
        - name: bundle
          hostPath: {path: /var/lib/verbsd, type: DirectoryOrCreate}
        - name: runtime
          hostPath: {path: /run/verbsd, type: DirectoryOrCreate}
