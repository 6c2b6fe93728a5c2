# The pod is planned as a whole: the NIC of one container is beside a GPU of the other.
apiVersion: v1
kind: Pod
metadata:
  name: two-containers
spec:
  restartPolicy: Never
  containers:
    - name: compute
      image: busybox:1.37
      command: [printenv, NVIDIA_VISIBLE_DEVICES]
      resources:
        limits:
          nvidia.com/gpu: 2
    - name: transfer
      image: busybox:1.37
      command: [printenv, DEVPLUGIN_RDMA_DEVICES]
      resources:
        limits:
          rdma/hca: 1
