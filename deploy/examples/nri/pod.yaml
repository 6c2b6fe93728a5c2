# With values.yaml beside this file, an RDMA pod needs neither IPC_LOCK nor root, and so passes the
# Pod Security level `restricted`. It prints what it was given, and needs no real device.
apiVersion: v1
kind: Pod
metadata:
  name: no-capabilities
spec:
  restartPolicy: Never
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: main
      image: busybox:1.37
      command:
        - sh
        - -c
        - |
          echo "locked memory, KiB: $(ulimit -l)"
          echo "near CPUs: $DEVPLUGIN_CPUS"
          grep Cpus_allowed_list /proc/self/status
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      resources:
        limits:
          nvidia.com/gpu: 2
          rdma/hca: 2
