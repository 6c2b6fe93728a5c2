apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: gpus, namespace: flux-system}
spec:
  chart:
    spec:
      chart: nvidia-device-plugin
      sourceRef: {kind: HelmRepository, name: nvdp}
  values:
    deviceIDStrategy: index
    config:
      map:
        default: |
          version: v1
          sharing:
            timeSlicing:
              resources: [{name: nvidia.com/gpu, replicas: 2}]
