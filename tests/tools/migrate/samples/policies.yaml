apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata: {name: gpus}
spec:
  mig: {strategy: single}
  driver: {enabled: false}
  cdi: {enabled: false}
  devicePlugin:
    env:
      - {name: NVIDIA_VISIBLE_DEVICES, value: "1,3"}
---
apiVersion: mellanox.com/v1alpha1
kind: NicClusterPolicy
metadata: {name: nics}
spec:
  sriovDevicePlugin:
    config: |
      {"resourceList": [{"resourcePrefix": "example.com", "resourceName": "vf",
        "selectors": {"isRdma": true, "pfNames": ["eth1#0,2-4"]}}]}
