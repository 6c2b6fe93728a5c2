last-good-config.json: [nvidia.com/gpu, nvidia.com/mig-1g.10gb, rdma/hca]
faults.json, grants.json and machine.json:
  GPU-0: [false, xid]
  GPU-1: [false, xid]
  GPU-2: [true, ecc, default/old]
  GPU-3: [false, lost]
  GPU-4: [false, unresponsive]
  GPU-5: [false, remap_failed]
  GPU-6: [false, recovery_action]
  GPU-7: [false, remap_pending]
  GPU-8: [false, fabric_not_ready]
  GPU-9: [false, cordoned]
  GPU-10: [true, null]
  '0000:14:00.0': [true, null]
  '0000:24:01.0': [false, missing]
  '0000:34:02.0': [true, null, default/old]
  '0000:44:03.0': [true, port_down]
faults.json, time of an Xid: 1700000000.5
machine.json, in the report:
  gpus: [[0, 0, 0], [1, 0, 0], [2, 1, 1], [3, 1, 1], [4, 1, 1], [5, 1, 1], [6, 1, 1], [7, 1, 1], [9, 1, 1], [8, 1, 1], [10, 1, 1]]
  distances: '455555555514555555555554155444444445514111111155411111115541111115541111155411115541115541155415541455554'
  nvlinks: [12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0, 0, 12, 0, 0]
machine.json, in Allocate:
- devices /dev/infiniband/rdma_cm /dev/infiniband/rdma_cm rw
- devices /dev/infiniband/uverbs3 /dev/infiniband/uverbs3 rw
- devices /dev/nvidia-caps/nvidia-cap1497 /dev/nvidia-caps/nvidia-cap1497 rw
- devices /dev/nvidia-caps/nvidia-cap1498 /dev/nvidia-caps/nvidia-cap1498 rw
- devices /dev/nvidia-uvm /dev/nvidia-uvm rw
- devices /dev/nvidia11 /dev/nvidia11 rw
- devices /dev/nvidiactl /dev/nvidiactl rw
- env DEVPLUGIN_RDMA_DEVICES=nic_3
- env NCCL_IB_HCA==nic_3
- env NVIDIA_VISIBLE_DEVICES=10:0
machine.json, lost in topo: []
publishers, locked files that stop the release: 1
after a reset of the GPUs and a change of mode:
  GPU-0: [true, null]
  GPU-1: [true, null]
  GPU-2: [false, held_elsewhere, default/old]
  GPU-3: [false, xid]
  GPU-4: [true, null]
  GPU-5: [true, null]
  GPU-6: [true, null]
  GPU-7: [true, null]
  GPU-8: [true, null]
  GPU-9: [false, cordoned]
  GPU-10: [true, null]
  '0000:14:00.0': [true, null]
  '0000:24:01.0': [false, missing]
  '0000:34:02.0': [false, held_elsewhere, default/old]
  '0000:44:03.0': [true, port_down]
