# A pod that uses the daemon of its node, from daemonset.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: rdma-client
spec:
  hostNetwork: true  # The devices have the node's addresses.
  restartPolicy: Never
  securityContext:
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: application
      image: verbsd  # Or any image with glibc 2.28 and rdma-core.
      imagePullPolicy: IfNotPresent
      command: [/verbsd/bin/verbsctl, run, --, ib_write_bw, -d, roce_eth0, -x, "1", -F]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
      volumeMounts:
        - {name: bundle, mountPath: /verbsd, readOnly: true}
        - {name: runtime, mountPath: /run/verbsd, readOnly: true}
  volumes:
    - name: bundle
      hostPath: {path: /var/lib/verbsd, type: Directory}
    - name: runtime
      hostPath: {path: /run/verbsd, type: Directory}
