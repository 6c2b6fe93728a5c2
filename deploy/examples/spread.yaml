# A pod that picks its own strategy (docs/strategies.md).
apiVersion: v1
kind: Pod
metadata:
  name: spread
  annotations:
    devplugin/strategy: spread
spec:
  restartPolicy: Never
  containers:
    - name: show
      image: busybox:1.37
      command: [printenv, NVIDIA_VISIBLE_DEVICES]
      resources:
        limits:
          nvidia.com/gpu: 2
