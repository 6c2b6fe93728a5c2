# RoCE needs the NIC's network interface in the pod. This needs Multus, the host-device CNI and the
# whereabouts IPAM. For VFs, use "type": "sriov".
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: roce
  annotations:
    k8s.v1.cni.cncf.io/resourceName: rdma/roce
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "type": "host-device",
      "ipam": {"type": "whereabouts", "range": "192.168.100.0/24"}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: roce
  annotations:
    k8s.v1.cni.cncf.io/networks: roce,roce  # once for each NIC
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, 'echo "$NCCL_IB_HCA $PCIDEVICE_RDMA_ROCE"; ip address']
      securityContext:  # not needed with NRI (docs/nri.md)
        capabilities:
          add: [IPC_LOCK]
      resources:
        limits:
          nvidia.com/gpu: 2
          rdma/roce: 2
