# A pod with a daemon of its own, on the pod's address. It needs Kubernetes 1.29, and no privilege.
apiVersion: v1
kind: Pod
metadata:
  name: rdma-with-sidecar
spec:
  restartPolicy: Never
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: install
      image: &image verbsd
      imagePullPolicy: IfNotPresent
      command: [cp, -R, /opt/verbsd/., /verbsd]
      securityContext: &locked-down
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
      volumeMounts:
        - {name: bundle, mountPath: /verbsd}
    - name: verbsd
      image: *image
      imagePullPolicy: IfNotPresent
      restartPolicy: Always  # It starts before the application, and stops after it.
      command: [verbsd, --netdev, eth0]
      startupProbe:
        exec: {command: [verbsctl, counters, roce_eth0]}
        periodSeconds: 1
        failureThreshold: 30
      resources:
        requests: {cpu: 500m, memory: 256Mi}
      securityContext: *locked-down
      volumeMounts:
        - {name: runtime, mountPath: /run/verbsd}
  containers:
    - name: application
      image: *image  # Or any image with glibc 2.28 and rdma-core.
      imagePullPolicy: IfNotPresent
      command: [/verbsd/bin/verbsctl, run, --, ib_write_bw, -d, roce_eth0, -x, "1", -F]
      securityContext: *locked-down
      volumeMounts:
        - {name: bundle, mountPath: /verbsd, readOnly: true}
        - {name: runtime, mountPath: /run/verbsd, readOnly: true}
  volumes:
    - name: bundle
      emptyDir: {}
    - name: runtime
      emptyDir: {medium: Memory}
