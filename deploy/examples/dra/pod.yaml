# Two GPUs and their NICs through one claim. It needs the chart's `api: dra` (docs/dra.md).
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: two-rails}
spec:
  spec:
    devices:
      requests:
        - {name: gpus, exactly: {deviceClassName: devplugin-nvidia-com-gpu, count: 2}}
        - {name: nics, exactly: {deviceClassName: devplugin-rdma-hca, count: 2}}
---
apiVersion: v1
kind: Pod
metadata: {name: two-rails}
spec:
  restartPolicy: Never
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  resourceClaims: [{name: devices, resourceClaimTemplateName: two-rails}]
  containers:
    - name: main
      image: nvcr.io/nvidia/cuda:12.8.1-base-ubuntu24.04
      command: [printenv, DEVPLUGIN_GPUS, NCCL_IB_HCA]
      securityContext: {capabilities: {add: [IPC_LOCK]}}
      resources:
        claims: [{name: devices}]
