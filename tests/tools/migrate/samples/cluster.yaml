apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpus
spec:
  template:
    spec:
      containers:
        - name: nvidia-device-plugin-sidecar
          command: [config-manager]
          env:
            - name: DEFAULT_CONFIG
              value: whole
        - name: nvidia-device-plugin-ctr
          command: [nvidia-device-plugin]
          args: [--pass-device-specs]
          env:
            - name: NVIDIA_DRIVER_ROOT
              value: /run/nvidia/driver
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-configs
data:
  whole: |
    version: v1
  sliced.yaml: |
    version: v1
    sharing:
      timeSlicing:
        resources:
          - name: nvidia.com/gpu
            replicas: 8
