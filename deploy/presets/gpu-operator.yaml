# Chart values for nodes that NVIDIA's GPU Operator manages (docs/migration.md).
gpuOperator:
  enabled: true

# The Operator pauses this label while it replaces the driver or changes MIG instances, so the pod
# leaves, and its successor writes the specs anew. Only a nodeSelector makes the Operator wait for it.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"

runtimeClassName: nvidia
driverRoot: /run/nvidia/driver

configs:
  default:
    gpus:
      handover:
        via: [cdi-cri]
