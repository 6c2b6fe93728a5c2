topo:
  version: 1
  gpus:
  - id: GPU-0
    name: GPU0
    pci_address: '0000:13:00.0'
    pci_bridges: ['pci0000:10', '0000:10:00.0', '0000:11:00.0', '0000:12:30.0']
    numa_node: 0
    index: 0
    minor: 1
    product: NVIDIA H100
    memory_mib: 81920
    cpu_affinity: null
    mig: null
    clique: 00000000-0000-0000-0000-000000000001.7
  - id: GPU-1
    name: GPU1
    pci_address: '0000:23:01.0'
    pci_bridges: ['pci0000:20', '0000:20:00.0', '0000:21:00.0', '0000:22:31.0']
    numa_node: 0
    index: 1
    minor: 2
    product: NVIDIA H100
    memory_mib: 81920
    cpu_affinity: null
    mig: null
    clique: 00000000-0000-0000-0000-000000000001.7
  - id: GPU-2
    name: GPU2
    pci_address: '0000:33:02.0'
    pci_bridges: ['pci0000:30', '0000:30:00.0', '0000:31:00.0', '0000:32:32.0']
    numa_node: 1
    index: 2
    minor: 3
    product: NVIDIA H100
    memory_mib: 81920
    cpu_affinity: null
    mig: null
    clique: 00000000-0000-0000-0000-000000000001.7
  - id: GPU-3
    name: GPU3
    pci_address: '0000:43:03.0'
    pci_bridges: ['pci0000:40', '0000:40:00.0', '0000:41:00.0', '0000:42:33.0']
    numa_node: 1
    index: 3
    minor: 4
    product: NVIDIA H100
    memory_mib: 81920
    cpu_affinity: null
    mig: null
    clique: 00000000-0000-0000-0000-000000000001.7
  - id: GPU-4
    name: GPU4
    pci_address: '0000:43:04.0'
    pci_bridges: ['pci0000:40', '0000:40:00.0', '0000:41:00.0', '0000:42:34.0']
    numa_node: 1
    index: 4
    minor: 5
    product: NVIDIA H100
    memory_mib: 81920
    cpu_affinity: null
    mig: null
    clique: 00000000-0000-0000-0000-000000000001.7
  - id: GPU-5
    name: GPU5
    pci_address: '0000:43:05.0'
    pci_bridges: ['pci0000:40', '0000:40:00.0', '0000:41:00.0', '0000:42:35.0']
    numa_node: 1
    index: 5
    minor: 6
    product: NVIDIA H100
    memory_mib: 81920
    cpu_affinity: null
    mig:
    - id: MIG-0
      index: 0
      profile: 1g.10gb
      capabilities: [nvidia-caps/nvidia-cap822, nvidia-caps/nvidia-cap823]
    clique: 00000000-0000-0000-0000-000000000001.7
  nics:
  - id: '0000:14:00.0'
    name: nic_0
    pci_address: '0000:14:00.0'
    pci_bridges: ['pci0000:10', '0000:10:00.0', '0000:11:00.0', '0000:12:40.0']
    numa_node: 0
    ports:
    - {number: 1, state: ACTIVE, physical_state: LinkUp, link_layer: infiniband, rate_gbps: 400.0}
    netdevs: [net0]
    vendor: 15b3
    model: '1021'
    driver: mlx5_core
    uverbs: uverbs0
    umad: [umad0]
    issm: [issm0]
  - id: '0000:24:01.0'
    name: nic_1
    pci_address: '0000:24:01.0'
    pci_bridges: ['pci0000:20', '0000:20:00.0', '0000:21:00.0', '0000:22:41.0']
    numa_node: 0
    ports:
    - {number: 1, state: ACTIVE, physical_state: LinkUp, link_layer: infiniband, rate_gbps: 400.0}
    netdevs: [net1]
    vendor: 15b3
    model: '1021'
    driver: mlx5_core
    uverbs: uverbs1
    umad: [umad1]
    issm: [issm1]
  - id: '0000:34:02.0'
    name: nic_2
    pci_address: '0000:34:02.0'
    pci_bridges: ['pci0000:30', '0000:30:00.0', '0000:31:00.0', '0000:32:42.0']
    numa_node: 1
    ports:
    - {number: 1, state: ACTIVE, physical_state: LinkUp, link_layer: infiniband, rate_gbps: 200.0}
    netdevs: [net2]
    vendor: 15b3
    model: 101b
    driver: mlx5_core
    uverbs: uverbs2
    umad: [umad2]
    issm: [issm2]
  - id: '0000:44:03.0'
    name: nic_3
    pci_address: '0000:44:03.0'
    pci_bridges: ['pci0000:40', '0000:40:00.0', '0000:41:00.0', '0000:42:43.0']
    numa_node: 1
    ports:
    - {number: 1, state: ACTIVE, physical_state: LinkUp, link_layer: ethernet, rate_gbps: 100.0}
    - {number: 2, state: DOWN, physical_state: Polling, link_layer: ethernet, rate_gbps: 0.0}
    netdevs: [net3]
    vendor: '8086'
    model: '1592'
    driver: ice
    uverbs: uverbs3
    umad: [umad3]
    issm: [issm3]
  links:
  - {a: GPU-0, b: GPU-1, distance: NODE, nvlinks: 12}
  - {a: GPU-0, b: GPU-2, distance: SYS, nvlinks: 0}
  - {a: GPU-0, b: GPU-3, distance: SYS, nvlinks: 0}
  - {a: GPU-0, b: GPU-4, distance: SYS, nvlinks: 0}
  - {a: GPU-0, b: GPU-5, distance: SYS, nvlinks: 0}
  - {a: GPU-0, b: '0000:14:00.0', distance: PIX, nvlinks: 0}
  - {a: GPU-0, b: '0000:24:01.0', distance: NODE, nvlinks: 0}
  - {a: GPU-0, b: '0000:34:02.0', distance: SYS, nvlinks: 0}
  - {a: GPU-0, b: '0000:44:03.0', distance: SYS, nvlinks: 0}
  - {a: GPU-1, b: GPU-2, distance: SYS, nvlinks: 0}
  - {a: GPU-1, b: GPU-3, distance: SYS, nvlinks: 0}
  - {a: GPU-1, b: GPU-4, distance: SYS, nvlinks: 0}
  - {a: GPU-1, b: GPU-5, distance: SYS, nvlinks: 0}
  - {a: GPU-1, b: '0000:14:00.0', distance: NODE, nvlinks: 0}
  - {a: GPU-1, b: '0000:24:01.0', distance: PIX, nvlinks: 0}
  - {a: GPU-1, b: '0000:34:02.0', distance: SYS, nvlinks: 0}
  - {a: GPU-1, b: '0000:44:03.0', distance: SYS, nvlinks: 0}
  - {a: GPU-2, b: GPU-3, distance: NODE, nvlinks: 12}
  - {a: GPU-2, b: GPU-4, distance: NODE, nvlinks: 0}
  - {a: GPU-2, b: GPU-5, distance: NODE, nvlinks: 0}
  - {a: GPU-2, b: '0000:14:00.0', distance: SYS, nvlinks: 0}
  - {a: GPU-2, b: '0000:24:01.0', distance: SYS, nvlinks: 0}
  - {a: GPU-2, b: '0000:34:02.0', distance: PIX, nvlinks: 0}
  - {a: GPU-2, b: '0000:44:03.0', distance: NODE, nvlinks: 0}
  - {a: GPU-3, b: GPU-4, distance: PIX, nvlinks: 0}
  - {a: GPU-3, b: GPU-5, distance: PIX, nvlinks: 0}
  - {a: GPU-3, b: '0000:14:00.0', distance: SYS, nvlinks: 0}
  - {a: GPU-3, b: '0000:24:01.0', distance: SYS, nvlinks: 0}
  - {a: GPU-3, b: '0000:34:02.0', distance: NODE, nvlinks: 0}
  - {a: GPU-3, b: '0000:44:03.0', distance: PIX, nvlinks: 0}
  - {a: GPU-4, b: GPU-5, distance: PIX, nvlinks: 0}
  - {a: GPU-4, b: '0000:14:00.0', distance: SYS, nvlinks: 0}
  - {a: GPU-4, b: '0000:24:01.0', distance: SYS, nvlinks: 0}
  - {a: GPU-4, b: '0000:34:02.0', distance: NODE, nvlinks: 0}
  - {a: GPU-4, b: '0000:44:03.0', distance: PIX, nvlinks: 0}
  - {a: GPU-5, b: '0000:14:00.0', distance: SYS, nvlinks: 0}
  - {a: GPU-5, b: '0000:24:01.0', distance: SYS, nvlinks: 0}
  - {a: GPU-5, b: '0000:34:02.0', distance: NODE, nvlinks: 0}
  - {a: GPU-5, b: '0000:44:03.0', distance: PIX, nvlinks: 0}
  - {a: '0000:14:00.0', b: '0000:24:01.0', distance: NODE, nvlinks: 0}
  - {a: '0000:14:00.0', b: '0000:34:02.0', distance: SYS, nvlinks: 0}
  - {a: '0000:14:00.0', b: '0000:44:03.0', distance: SYS, nvlinks: 0}
  - {a: '0000:24:01.0', b: '0000:34:02.0', distance: SYS, nvlinks: 0}
  - {a: '0000:24:01.0', b: '0000:44:03.0', distance: SYS, nvlinks: 0}
  - {a: '0000:34:02.0', b: '0000:44:03.0', distance: NODE, nvlinks: 0}
  levels:
  - name: pcie_switch
    groups:
    - [GPU-0, '0000:14:00.0']
    - [GPU-1, '0000:24:01.0']
    - [GPU-2, '0000:34:02.0']
    - [GPU-3, GPU-4, GPU-5, '0000:44:03.0']
  - name: nvlink_island
    groups: [[GPU-0, GPU-1], [GPU-2, GPU-3]]
  - name: numa_node
    groups:
    - [GPU-0, GPU-1, '0000:14:00.0', '0000:24:01.0']
    - [GPU-2, GPU-3, GPU-4, GPU-5, '0000:34:02.0', '0000:44:03.0']
  left_out: []
  warnings: [<string>]
topo, with every key:
- name: pcie_switch
  groups:
  - [GPU-0, '0000:14:00.0']
  - [GPU-1, '0000:24:01.0']
  - [GPU-2, '0000:34:02.0']
  - [GPU-3, GPU-4, GPU-5, '0000:44:03.0']
- name: tray
  groups: [[GPU-0, GPU-2], [GPU-1, GPU-3]]
- name: nvlink_island
  groups: [[GPU-0, GPU-1], [GPU-2, GPU-3]]
- name: numa_node
  groups:
  - [GPU-0, GPU-1, '0000:14:00.0', '0000:24:01.0']
  - [GPU-2, GPU-3, GPU-4, GPU-5, '0000:34:02.0', '0000:44:03.0']
topo, with only rails: [{id: '0000:16:00.0', reason: <string>}, {id: '0000:2c:00.0', reason: <string>}]
GPUs and NICs of the built-in machines:
  hgx-h100: [8, 10]
  dgx-a100: [8, 10]
  dgx-1: [8, 4]
  dgx-2: [16, 8]
  gb200: [4, 4]
  pcie-bridged: [8, 4]
explain:
  version: 1
  time: null
  pod: null
  container: null
  strategy: topology
  devices:
    nvidia.com/gpu: [GPU0, GPU1]
    rdma/hca: [nic_0, nic_1]
  optimal: <boolean>
  quality: {nvlink_pairs: 1, nvlinks: 12, link_layers: 1, gpudirect_pairs: 2, same_numa_pairs: 2, numa_nodes: 1, pcie_distance: 0, gpus_with_near_nic: 2, nic_distance: 2, rate_gbps: 800.0}
  on_idle_node: {nvlink_pairs: <number>, nvlinks: <number>, link_layers: <number>, gpudirect_pairs: <number>, same_numa_pairs: <number>, numa_nodes: <number>, pcie_distance: <number>, gpus_with_near_nic: <number>, nic_distance: <number>, rate_gbps: <number>}
  shortfall: []
  runner_up:
    devices:
      nvidia.com/gpu: [<string>]
      rdma/hca: [<string>]
    quality: {nvlink_pairs: <number>, nvlinks: <number>, link_layers: <number>, gpudirect_pairs: <number>, same_numa_pairs: <number>, numa_nodes: <number>, pcie_distance: <number>, gpus_with_near_nic: <number>, nic_distance: <number>, rate_gbps: <number>}
    lost_on: <string>
  steps:
  - resource: nvidia.com/gpu
    stage: free
    candidates: [GPU0, GPU1, GPU2, GPU4, GPU5]
    skipped: false
  - resource: rdma/hca
    stage: free
    candidates: [nic_0, nic_1, nic_2, nic_3]
    skipped: false
  fallbacks: []
explain, with every stage:
- example.com/driver fastest nic_0
- example.com/driver free nic_0
- example.com/driver index nic_0
- example.com/driver least-used nic_0
- example.com/driver link-layer nic_0
- example.com/driver min-rate nic_0
- example.com/driver near-nic nic_0
- example.com/driver numa-nodes nic_0
- example.com/driver room nic_0
- example.com/driver tightest nic_0
- example.com/gpu fastest GPU0 GPU1
- example.com/gpu free GPU0 GPU1 GPU2 GPU3
- example.com/gpu index GPU1 GPU0
- example.com/gpu least-used GPU0 GPU1
- example.com/gpu link-layer GPU0 GPU1 GPU2 GPU3
- example.com/gpu min-rate GPU0 GPU1 GPU2 GPU3
- example.com/gpu near-nic GPU0 GPU1
- example.com/gpu numa-nodes GPU0 GPU1
- example.com/gpu room GPU0 GPU1
- example.com/gpu tightest GPU0 GPU1
