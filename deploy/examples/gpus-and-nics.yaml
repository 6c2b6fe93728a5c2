# Prints what it was given. It needs no real device, so it also runs with the chart's `topology`.
apiVersion: v1
kind: Pod
metadata:
  name: gpus-and-nics
spec:
  restartPolicy: Never
  containers:
    - name: show
      image: busybox:1.37
      command: [sh, -c, "env | grep -E '^(NVIDIA_VISIBLE|DEVPLUGIN_RDMA|NCCL_IB)_'"]
      resources:
        limits:
          nvidia.com/gpu: 4
          rdma/hca: 4
