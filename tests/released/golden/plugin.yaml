defaults:
  resources: [nvidia.com/gpu, rdma/hca]
  IDs and NUMA nodes of nvidia.com/gpu: [GPU-0@0, GPU-1@0, GPU-2@1, GPU-3@1, GPU-4@1, GPU-5@1]
  IDs and NUMA nodes of rdma/hca: ['0000:14:00.0@0', '0000:24:01.0@0', '0000:34:02.0@1', '0000:44:03.0@1']
  Allocate of nvidia.com/gpu: ['env NVIDIA_VISIBLE_DEVICES=GPU-0,GPU-1']
  Allocate of rdma/hca:
  - devices /dev/infiniband/rdma_cm /dev/infiniband/rdma_cm rw
  - devices /dev/infiniband/uverbs0 /dev/infiniband/uverbs0 rw
  - devices /dev/infiniband/uverbs1 /dev/infiniband/uverbs1 rw
  - env DEVPLUGIN_RDMA_DEVICES=nic_0,nic_1
  - env NCCL_IB_HCA==nic_0,nic_1
volume-mounts:
  resources: [example.com/mounted]
  IDs and NUMA nodes of example.com/mounted: [GPU-0@0, GPU-1@0, GPU-2@1, GPU-3@1, GPU-4@1, GPU-5@1]
  Allocate of example.com/mounted:
  - env NVIDIA_VISIBLE_DEVICES=/var/run/nvidia-container-devices
  - mounts /var/run/nvidia-container-devices/GPU-0 /dev/null
  - mounts /var/run/nvidia-container-devices/GPU-1 /dev/null
  - mounts /var/run/nvidia-container-devices/imex/0 /dev/null
time-slicing:
  resources: [nvidia.com/gpu.shared, rdma/hca]
  IDs and NUMA nodes of nvidia.com/gpu.shared: ['GPU-0::0@0', 'GPU-0::1@0', 'GPU-1::0@0', 'GPU-1::1@0', 'GPU-2::0@1', 'GPU-2::1@1', 'GPU-3::0@1', 'GPU-3::1@1', 'GPU-4::0@1', 'GPU-4::1@1', 'GPU-5::0@1', 'GPU-5::1@1']
  IDs and NUMA nodes of rdma/hca: ['0000:14:00.0@0', '0000:34:02.0@1']
  Allocate of nvidia.com/gpu.shared: ['env NVIDIA_VISIBLE_DEVICES=GPU-0,GPU-1,GPU-2,GPU-3,GPU-4,GPU-5']
mig-single:
  resources: [example.com/mig, rdma/hca]
  IDs and NUMA nodes of example.com/mig: [MIG-0@1]
  IDs and NUMA nodes of rdma/hca: ['0000:14:00.0@0', '0000:24:01.0@0', '0000:34:02.0@1', '0000:44:03.0@1']
  Allocate of example.com/mig: [env NVIDIA_VISIBLE_DEVICES=MIG-0]
no-gpus:
  resources: [example.com/pool]
  IDs and NUMA nodes of example.com/pool: [0@, 1@]
  Allocate of example.com/pool:
  - devices /dev/infiniband/rdma_cm /dev/infiniband/rdma_cm rw
  - devices /dev/infiniband/uverbs0 /dev/infiniband/uverbs0 rw
  - devices /dev/infiniband/uverbs1 /dev/infiniband/uverbs1 rw
  - devices /dev/infiniband/uverbs2 /dev/infiniband/uverbs2 rw
  - devices /dev/infiniband/uverbs3 /dev/infiniband/uverbs3 rw
  - env DEVPLUGIN_RDMA_DEVICES=nic_0,nic_1,nic_2,nic_3
  - env NCCL_IB_HCA==nic_0,nic_1,nic_2,nic_3
cdi-cri:
  resources: [nvidia.com/gpu, rdma/hca]
  IDs and NUMA nodes of nvidia.com/gpu: [GPU-0@0, GPU-1@0, GPU-2@1, GPU-3@1, GPU-4@1, GPU-5@1]
  IDs and NUMA nodes of rdma/hca: ['0000:14:00.0@0']
  Allocate of nvidia.com/gpu:
  - cdi_devices k8s.device-plugin.nvidia.com/gdrcopy=all
  - cdi_devices k8s.device-plugin.nvidia.com/gds=all
  - cdi_devices k8s.device-plugin.nvidia.com/gpu=GPU-0
  - cdi_devices k8s.device-plugin.nvidia.com/imex-channel=0
  - env NVIDIA_GDRCOPY=enabled
  - env NVIDIA_GDS=enabled
  Allocate of rdma/hca:
  - cdi_devices devplugin/rdma=0000:14:00.0
  - env DEVPLUGIN_RDMA_DEVICES=nic_0
  - env NCCL_IB_HCA==nic_0
  - env PCIDEVICE_RDMA_HCA=0000:14:00.0
  - env PCIDEVICE_RDMA_HCA_INFO={"0000:14:00.0":{"generic":{"deviceID":"0000:14:00.0"},"rdma":{"uverbs":"/dev/infiniband/uverbs0","rdma_cm":"/dev/infiniband/rdma_cm","rdma_dev":"nic_0"}}}
host files:
  devplugin-rdma.json:
    cdiVersion: 0.5.0
    kind: devplugin/rdma
    devices:
    - name: '0000:14:00.0'
      containerEdits:
        deviceNodes:
        - {path: /dev/infiniband/uverbs0, permissions: rw}
        - {path: /dev/infiniband/rdma_cm, permissions: rw}
    - name: '0000:24:01.0'
      containerEdits:
        deviceNodes:
        - {path: /dev/infiniband/uverbs1, permissions: rw}
        - {path: /dev/infiniband/rdma_cm, permissions: rw}
    - name: '0000:34:02.0'
      containerEdits:
        deviceNodes:
        - {path: /dev/infiniband/uverbs2, permissions: rw}
        - {path: /dev/infiniband/rdma_cm, permissions: rw}
    - name: '0000:44:03.0'
      containerEdits:
        deviceNodes:
        - {path: /dev/infiniband/uverbs3, permissions: rw}
        - {path: /dev/infiniband/rdma_cm, permissions: rw}
  rdma-hca-0000:14:00.0-device.json:
    type: pci
    version: 1.1.0
    pci: {pci-address: '0000:14:00.0', rdma-device: nic_0}
cdi-annotations:
  resources: [example.com/annotated, rdma/hca]
  IDs and NUMA nodes of example.com/annotated: [GPU-0@0, GPU-1@0, GPU-2@1, GPU-3@1, GPU-4@1, GPU-5@1]
  IDs and NUMA nodes of rdma/hca: ['0000:14:00.0@0', '0000:24:01.0@0', '0000:34:02.0@1', '0000:44:03.0@1']
  Allocate of example.com/annotated: [annotation example.com/devplugin_3656bb4a=example.com/gpu=0, env NVIDIA_VISIBLE_DEVICES=0]
  Allocate of rdma/hca:
  - annotation example.com/devplugin_a6bf57c9=devplugin/rdma=0000:14:00.0
  - env DEVPLUGIN_RDMA_DEVICES=nic_0
  - env NCCL_IB_HCA==nic_0
every-key:
  resources:
  - example.com/address
  - example.com/all
  - example.com/driver
  - example.com/gpu
  - example.com/layer
  - example.com/memory
  - example.com/model
  - example.com/near
  - example.com/netdev
  - example.com/own
  - example.com/rate
  - example.com/vendor
  - nvidia.com/mig-1g.10gb.shared
  IDs and NUMA nodes of example.com/gpu: [GPU-0@0, GPU-1@0, GPU-2@1, GPU-3@1]
  IDs and NUMA nodes of nvidia.com/mig-1g.10gb.shared: ['MIG-0::0@1', 'MIG-0::1@1']
  IDs and NUMA nodes of example.com/memory: ['GPU-4::0x20480@1', 'GPU-4::1x20480@1', 'GPU-4::2x20480@1', 'GPU-4::3x20480@1']
  IDs and NUMA nodes of example.com/own: ['0000:24:01.0@0']
  IDs and NUMA nodes of example.com/netdev: ['0000:14:00.0::0@0', '0000:14:00.0::1@0']
  IDs and NUMA nodes of example.com/address: ['0000:34:02.0::0@1']
  IDs and NUMA nodes of example.com/vendor: ['0000:44:03.0::0@1']
  IDs and NUMA nodes of example.com/model: ['0000:34:02.0::0@1']
  IDs and NUMA nodes of example.com/driver: ['0000:14:00.0::0@0', '0000:34:02.0::0@1']
  IDs and NUMA nodes of example.com/layer: ['0000:44:03.0::0@1']
  IDs and NUMA nodes of example.com/rate: ['0000:34:02.0::0@1']
  IDs and NUMA nodes of example.com/near: [0@, 1@]
  IDs and NUMA nodes of example.com/all: [0@, 1@]
  Allocate of example.com/gpu:
  - devices /dev/infiniband/issm0 /dev/infiniband/issm0 rw
  - devices /dev/infiniband/rdma_cm /dev/infiniband/rdma_cm rw
  - devices /dev/infiniband/umad0 /dev/infiniband/umad0 rw
  - devices /dev/infiniband/uverbs0 /dev/infiniband/uverbs0 rw
  - devices /dev/nvidia-caps-imex-channels/channel0 /run/nvidia/driver/dev/nvidia-caps-imex-channels/channel0 rw
  - devices /dev/nvidia-uvm /run/nvidia/driver/dev/nvidia-uvm rw
  - devices /dev/nvidia1 /run/nvidia/driver/dev/nvidia1 rw
  - devices /dev/nvidiactl /run/nvidia/driver/dev/nvidiactl rw
  - env DEVPLUGIN_RDMA_DEVICES=nic_0
  - env NVIDIA_GDRCOPY=enabled
  - env NVIDIA_GDS=enabled
  - env NVIDIA_IMEX_CHANNELS=0
  - env NVIDIA_VISIBLE_DEVICES=0
  - env NVSHMEM_HCA_LIST=nic_0:1
  - env UCX_NET_DEVICES=nic_0:1
  Allocate of nvidia.com/mig-1g.10gb.shared:
  - devices /dev/nvidia-caps-imex-channels/channel0 /run/nvidia/driver/dev/nvidia-caps-imex-channels/channel0 rw
  - devices /dev/nvidia-caps/nvidia-cap822 /run/nvidia/driver/dev/nvidia-caps/nvidia-cap822 rw
  - devices /dev/nvidia-caps/nvidia-cap823 /run/nvidia/driver/dev/nvidia-caps/nvidia-cap823 rw
  - devices /dev/nvidia-uvm /run/nvidia/driver/dev/nvidia-uvm rw
  - devices /dev/nvidia6 /run/nvidia/driver/dev/nvidia6 rw
  - devices /dev/nvidiactl /run/nvidia/driver/dev/nvidiactl rw
  - env NVIDIA_GDRCOPY=enabled
  - env NVIDIA_GDS=enabled
  - env NVIDIA_IMEX_CHANNELS=0
  - env NVIDIA_VISIBLE_DEVICES=5:0
  Allocate of example.com/own:
  - devices /dev/infiniband/issm1 /dev/infiniband/issm1 rw
  - devices /dev/infiniband/rdma_cm /dev/infiniband/rdma_cm rw
  - devices /dev/infiniband/umad1 /dev/infiniband/umad1 rw
  - devices /dev/infiniband/uverbs1 /dev/infiniband/uverbs1 rw
  - env DEVPLUGIN_RDMA_DEVICES=nic_1
  - env NVSHMEM_HCA_LIST=nic_1:1
  - env PCIDEVICE_EXAMPLE_COM_OWN=0000:24:01.0
  - env PCIDEVICE_EXAMPLE_COM_OWN_INFO={"0000:24:01.0":{"generic":{"deviceID":"0000:24:01.0"},"rdma":{"uverbs":"/dev/infiniband/uverbs1","umad":"/dev/infiniband/umad1","issm":"/dev/infiniband/issm1","rdma_cm":"/dev/infiniband/rdma_cm","rdma_dev":"nic_1"}}}
  - env UCX_NET_DEVICES=nic_1:1
  Allocate of example.com/memory:
  - devices /dev/nvidia-caps-imex-channels/channel0 /run/nvidia/driver/dev/nvidia-caps-imex-channels/channel0 rw
  - devices /dev/nvidia-uvm /run/nvidia/driver/dev/nvidia-uvm rw
  - devices /dev/nvidia5 /run/nvidia/driver/dev/nvidia5 rw
  - devices /dev/nvidiactl /run/nvidia/driver/dev/nvidiactl rw
  - env DEVPLUGIN_GPU_MEMORY_FRACTION=0.5
  - env DEVPLUGIN_GPU_MEMORY_MIB=40960
  - env NVIDIA_GDRCOPY=enabled
  - env NVIDIA_GDS=enabled
  - env NVIDIA_IMEX_CHANNELS=0
  - env NVIDIA_VISIBLE_DEVICES=4
  Allocate of example.com/netdev:
  - devices /dev/infiniband/issm0 /dev/infiniband/issm0 rw
  - devices /dev/infiniband/rdma_cm /dev/infiniband/rdma_cm rw
  - devices /dev/infiniband/umad0 /dev/infiniband/umad0 rw
  - devices /dev/infiniband/uverbs0 /dev/infiniband/uverbs0 rw
  - env DEVPLUGIN_RDMA_DEVICES=nic_0
  - env NVSHMEM_HCA_LIST=nic_0:1
  - env UCX_NET_DEVICES=nic_0:1
  Allocate of example.com/all:
  - devices /dev/infiniband/issm0 /dev/infiniband/issm0 rw
  - devices /dev/infiniband/issm3 /dev/infiniband/issm3 rw
  - devices /dev/infiniband/rdma_cm /dev/infiniband/rdma_cm rw
  - devices /dev/infiniband/umad0 /dev/infiniband/umad0 rw
  - devices /dev/infiniband/umad3 /dev/infiniband/umad3 rw
  - devices /dev/infiniband/uverbs0 /dev/infiniband/uverbs0 rw
  - devices /dev/infiniband/uverbs3 /dev/infiniband/uverbs3 rw
  - env DEVPLUGIN_RDMA_DEVICES=nic_0,nic_3
  - env NVSHMEM_HCA_LIST=nic_0:1,nic_3:1
  - env UCX_NET_DEVICES=nic_0:1,nic_3:1
NICs near the pod's GPU: nic_0
status:
  version: 1
  not_ready: null
  config_source: <string>
  config_error: null
  nvml: running
  resources:
  - {name: example.com/gpu, mode: exclusive, strategy: affinity, watched: true, total: 4, healthy: 2, free: 1}
  - {name: nvidia.com/mig-1g.10gb.shared, mode: packed, strategy: affinity, watched: true, total: 2, healthy: 2, free: 2}
  - {name: example.com/memory, mode: memory, strategy: affinity, watched: true, total: 4, healthy: 4, free: 4}
  - {name: example.com/own, mode: exclusive, strategy: spread, watched: true, total: 1, healthy: 1, free: 1}
  - {name: example.com/netdev, mode: shared, strategy: lowest, watched: true, total: 2, healthy: 2, free: 2}
  - {name: example.com/address, mode: shared, strategy: lowest, watched: true, total: 1, healthy: 0, free: 0}
  - {name: example.com/vendor, mode: shared, strategy: lowest, watched: true, total: 1, healthy: 0, free: 0}
  - {name: example.com/model, mode: shared, strategy: lowest, watched: true, total: 1, healthy: 0, free: 0}
  - {name: example.com/driver, mode: shared, strategy: lowest, watched: true, total: 2, healthy: 1, free: 1}
  - {name: example.com/layer, mode: shared, strategy: lowest, watched: true, total: 1, healthy: 0, free: 0}
  - {name: example.com/rate, mode: shared, strategy: lowest, watched: true, total: 1, healthy: 0, free: 0}
  - {name: example.com/near, mode: pool, strategy: null, watched: true, total: 2, healthy: 2, free: 1}
  - {name: example.com/all, mode: pool, strategy: null, watched: true, total: 2, healthy: 2, free: 2}
  devices:
  - id: GPU-0
    name: GPU0
    resources: [example.com/gpu]
    left_out: null
    healthy: true
    condition: null
    holders: [default/job]
  - id: GPU-1
    name: GPU1
    resources: [example.com/gpu]
    left_out: null
    healthy: true
    condition: null
    holders: []
  - id: GPU-2
    name: GPU2
    resources: [example.com/gpu]
    left_out: null
    healthy: false
    condition: {healthy: false, reason: xid, detail: <string>, since: <number>}
    holders: []
  - id: GPU-3
    name: GPU3
    resources: [example.com/gpu]
    left_out: null
    healthy: false
    condition: {healthy: false, reason: xid, detail: <string>, since: <number>}
    holders: []
  - id: GPU-4
    name: GPU4
    resources: [example.com/memory]
    left_out: null
    healthy: true
    condition: null
    holders: []
  - id: GPU-5
    name: GPU5
    resources: [nvidia.com/mig-1g.10gb.shared]
    left_out: null
    healthy: true
    condition: null
    holders: []
  - id: '0000:14:00.0'
    name: nic_0
    resources: [example.com/netdev, example.com/driver, example.com/near, example.com/all, accompanying]
    left_out: null
    healthy: true
    condition: null
    holders: [default/job]
  - id: '0000:24:01.0'
    name: nic_1
    resources: [example.com/own]
    left_out: null
    healthy: true
    condition: null
    holders: []
  - id: '0000:34:02.0'
    name: nic_2
    resources:
    - example.com/address
    - example.com/model
    - example.com/driver
    - example.com/rate
    - example.com/near
    - example.com/all
    - accompanying
    left_out: null
    healthy: false
    condition: {healthy: false, reason: cordoned, detail: <string>, since: <number>}
    holders: []
  - id: '0000:44:03.0'
    name: nic_3
    resources: [example.com/vendor, example.com/layer, example.com/near, example.com/all]
    left_out: null
    healthy: false
    condition: {healthy: false, reason: port_down, detail: <string>, since: <number>}
    holders: []
  warnings: [<string>]
  decisions:
  - version: 1
    time: <number>
    pod: default/job
    container: main
    strategy: lowest
    devices:
      example.com/gpu: [GPU0]
      example.com/near: [nic_0]
    optimal: <boolean>
    quality: {nvlink_pairs: 0, nvlinks: 0, link_layers: 1, gpudirect_pairs: 1, same_numa_pairs: 1, numa_nodes: 1, pcie_distance: 0, gpus_with_near_nic: 1, nic_distance: 1, rate_gbps: 400.0}
    on_idle_node: {nvlink_pairs: <number>, nvlinks: <number>, link_layers: <number>, gpudirect_pairs: <number>, same_numa_pairs: <number>, numa_nodes: <number>, pcie_distance: <number>, gpus_with_near_nic: <number>, nic_distance: <number>, rate_gbps: <number>}
    shortfall: []
    runner_up:
      devices:
        example.com/gpu: [<string>]
      quality: {nvlink_pairs: <number>, nvlinks: <number>, link_layers: <number>, gpudirect_pairs: <number>, same_numa_pairs: <number>, numa_nodes: <number>, pcie_distance: <number>, gpus_with_near_nic: <number>, nic_distance: <number>, rate_gbps: <number>}
      lost_on: <string>
    steps:
    - resource: example.com/gpu
      stage: free
      candidates: [GPU0, GPU1, GPU2, GPU3]
      skipped: false
    - resource: example.com/gpu
      stage: index
      candidates: [GPU0, GPU1, GPU2, GPU3]
      skipped: false
    fallbacks: []
  shadow: null
report:
  version: 1
  shape:
    gpus: [[0, 0, 0], [1, 0, 0], [2, 1, 1], [3, 1, 1], [4, 1, 1], [5, 1, 1]]
    nics:
    - [0, 0, 400.0, [infiniband]]
    - [1, 0, 400.0, [infiniband]]
    - [2, 1, 200.0, [infiniband]]
    - [3, 1, 100.0, [ethernet]]
    distances: '455551455555541554445514115541155415541455554'
    nvlinks: [12, 0, 0, 0, 0, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0]
    offers:
    - resource: example.com/gpu
      strategy: affinity
      candidates: [[0, 1], [1, 1], [2, 1], [3, 1]]
    - resource: nvidia.com/mig-1g.10gb.shared
      strategy: affinity
      candidates: [[5, 2]]
      mode: packed
      oneOnly: true
    - resource: example.com/memory
      strategy: affinity
      candidates: [[4, 4]]
      mode: memory
    - resource: example.com/own
      strategy: spread
      candidates: [[7, 1]]
    - resource: example.com/netdev
      strategy: lowest
      candidates: [[6, 2]]
      mode: shared
    - resource: example.com/address
      strategy: lowest
      candidates: [[8, 1]]
      mode: shared
    - resource: example.com/vendor
      strategy: lowest
      candidates: [[9, 1]]
      mode: shared
    - resource: example.com/model
      strategy: lowest
      candidates: [[8, 1]]
      mode: shared
    - resource: example.com/driver
      strategy: lowest
      candidates: [[6, 1], [8, 1]]
      mode: shared
    - resource: example.com/layer
      strategy: lowest
      candidates: [[9, 1]]
      mode: shared
    - resource: example.com/rate
      strategy: lowest
      candidates: [[8, 1]]
      mode: shared
    topologyManager: {policy: best-effort, scope: container}
    pools:
    - resource: example.com/near
      nics: [6, 9]
      near: true
    - resource: example.com/all
      nics: [6, 9]
    accompanying: [6, 8]
    levels:
    - [[0, 6], [1, 7], [2, 8], [3, 4, 5, 9]]
    - [[0, 2], [1, 3]]
    - [[0, 1], [2, 3]]
    - [[0, 1, 6, 7], [2, 3, 4, 5, 8, 9]]
    strategies:
      lowest:
        filters: []
        sorters: [index]
        binder: first-fit
      picky:
        filters:
        - name: link-layer
          options: {layer: infiniband}
        - name: min-rate
          options: {gbps: 300}
        - name: numa-nodes
          options:
            nodes: [0]
        - near-nic
        - room
        sorters: [fastest, least-used, tightest, {name: index, options: {reverse: true}}]
        binder:
          name: first-fit
          options: {}
  unhealthy: [2, 3, 8, 9]
  held:
    job:
      example.com/gpu: [[0, 1]]
labels:
- devplugin/gpudirect
- devplugin/interconnect
- devplugin/link-layer
- devplugin/nics
- nvidia.com/gpu.clique
HTTP:
  /healthz: 200
  /readyz: 200
  devplugin_fallbacks: [counter, label cause]
  devplugin_placements: [counter, label quality, label strategy]
  devplugin_gpudirect_pairs: [counter]
  devplugin_gpudirect_pairs_possible: [counter]
  devplugin_publish_writes: [counter, label kind, label result]
  devplugin_call_seconds: [histogram, label call, label le]
  devplugin_pod_resources_seconds: [histogram, label le]
  devplugin_devices: [gauge, label resource, label state]
  devplugin_device_healthy: [gauge, label device, label name, label reason, label resource]
  devplugin_device_condition_timestamp_seconds: [gauge, label device, label name, label reason, label resource]
  devplugin_device_holders: [gauge, label device, label name, label resource]
  devplugin_device_held_by: [gauge, label device, label name, label namespace, label pod, label resource]
  devplugin_kubelet_watching: [gauge, label resource]
  devplugin_shadow_containers: [gauge]
  devplugin_nvml_state: [gauge, label state]
  devplugin_config_ok: [gauge]
'{"type":"Clear","device":"GPU3"}': {error: null, message: <string>, status: null}
'{"type":"Clear","device":"GPU99"}': {error: <string>, message: <string>, status: null}
'{"type":"ReleaseNvml","seconds":60.0}': {error: null, message: <string>, status: null}
'{"type":"ResumeNvml"}': {error: null, message: <string>, status: null}
shadow:
- pod: default/job
  container: main
  devices:
    example.com/gpu: [GPU0]
  quality: {nvlink_pairs: 0, nvlinks: 0, link_layers: 1, gpudirect_pairs: 1, same_numa_pairs: 1, numa_nodes: 1, pcie_distance: 0, gpus_with_near_nic: 1, nic_distance: 1, rate_gbps: 400.0}
  would_choose:
    example.com/gpu: [<string>]
  would_get: {nvlink_pairs: <number>, nvlinks: <number>, link_layers: <number>, gpudirect_pairs: <number>, same_numa_pairs: <number>, numa_nodes: <number>, pcie_distance: <number>, gpus_with_near_nic: <number>, nic_distance: <number>, rate_gbps: <number>}
  shortfall: []
metric: [gauge, label quality]
