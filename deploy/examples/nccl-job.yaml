# An all-reduce between two nodes over InfiniBand, with 4 GPUs and 4 NICs on each.
# This has NOT run on real hardware. RoCE also needs the NICs' netdevs in the pod (docs/install.md).
# In the log, "via NET/IB/…/GDRDMA" shows that GPUDirect RDMA is in use.
apiVersion: v1
kind: Service
metadata:
  name: nccl
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: nccl
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nccl
data:
  all_reduce.py: |
    import os
    import time

    import torch
    import torch.distributed as dist

    ROUNDS = 20
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    ranks = dist.get_world_size()
    data = torch.ones(1 << 28, device="cuda")
    dist.all_reduce(data)
    assert (data == ranks).all()

    start = time.perf_counter()
    for _ in range(ROUNDS):
        dist.all_reduce(data)
    torch.cuda.synchronize()
    rate = ROUNDS * data.nbytes / (time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(f"bus bandwidth: {rate * 2 * (ranks - 1) / ranks / 1e9:.1f} GB/s")
    dist.destroy_process_group()
---
apiVersion: batch/v1
kind: Job
metadata:
  name: nccl
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      annotations:
        devplugin/rails: 0-3  # the same GPUs and NICs on both nodes
    spec:
      restartPolicy: Never
      subdomain: nccl
      runtimeClassName: nvidia  # remove it where NVIDIA's runtime is the default
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  batch.kubernetes.io/job-name: nccl
      containers:
        - name: nccl
          image: nvcr.io/nvidia/pytorch:25.01-py3
          command:
            - sh
            - -c
            - >-
              exec torchrun --nnodes=2 --nproc-per-node=4 --node-rank="$JOB_COMPLETION_INDEX"
              --master-addr=nccl-0.nccl --master-port=29500 /job/all_reduce.py
          env:  # not NCCL_IB_HCA: the plugin sets it to the NICs that were granted
            - {name: NCCL_DEBUG, value: INFO}
            - {name: NCCL_NET, value: IB}  # fail, rather than fall back to TCP
          securityContext:  # not needed with NRI (docs/nri.md)
            capabilities:
              add: [IPC_LOCK]
          resources:
            limits:
              nvidia.com/gpu: 4
              rdma/hca: 4
          volumeMounts:
            - {name: job, mountPath: /job}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: job
          configMap: {name: nccl}
        - name: shm
          emptyDir: {medium: Memory}
