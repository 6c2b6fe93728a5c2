nodes:
  version: 1
  label_keys: [topology.kubernetes.io/zone]
  nodes:
  - name: every-key
    labels: {topology.kubernetes.io/zone: a}
    problem: null
    resources:
      example.com/gpu: {free: 1, total: 4}
      nvidia.com/mig-1g.10gb.shared: {free: 2, total: 2}
      example.com/memory: {free: 4, total: 4}
      example.com/own: {free: 1, total: 1}
      example.com/netdev: {free: 2, total: 2}
      example.com/address: {free: 0, total: 1}
      example.com/vendor: {free: 0, total: 1}
      example.com/model: {free: 0, total: 1}
      example.com/driver: {free: 1, total: 2}
      example.com/layer: {free: 0, total: 1}
      example.com/rate: {free: 0, total: 1}
    largest_whole_group: 0
    answer:
      fits: false
      reason: <string>
      score: <number>
      quality: null
      shortfall: []
  - name: plain
    labels: {topology.kubernetes.io/zone: a}
    problem: null
    resources:
      nvidia.com/gpu: {free: 6, total: 6}
      rdma/hca: {free: 4, total: 4}
    largest_whole_group: 6
    answer:
      fits: true
      reason: null
      score: <number>
      quality: {nvlink_pairs: 1, nvlinks: 12, link_layers: 1, gpudirect_pairs: 2, same_numa_pairs: 2, numa_nodes: 1, pcie_distance: 0, gpus_with_near_nic: 2, nic_distance: 2, rate_gbps: 800.0}
      shortfall: []
  - name: silent
    labels: {topology.kubernetes.io/zone: a}
    problem: <string>
    resources: {}
    largest_whole_group: null
    answer:
      fits: null
      reason: <string>
      score: <number>
      quality: null
      shortfall: []
2 GPUs, 2 NICs:
  FailedAndUnresolvableNodes: {}
  NodeNames: [plain, every-key, silent]
3 GPUs, nvlink:
  FailedAndUnresolvableNodes: {plain: <string>}
  NodeNames: [every-key, silent]
5 GPUs, same-numa:
  FailedAndUnresolvableNodes: {plain: <string>}
  NodeNames: [every-key, silent]
1 GPU, 1 NIC, gpudirect:
  FailedAndUnresolvableNodes: {}
  NodeNames: [plain, every-key, silent]
1 GPU, no NIC, gpudirect:
  FailedAndUnresolvableNodes: {plain: <string>}
  NodeNames: [every-key, silent]
a GPU and a NIC of every-key:
  FailedAndUnresolvableNodes: {}
  NodeNames: [plain, every-key, silent]
2 GPUs of every-key:
  FailedAndUnresolvableNodes: {every-key: <string>}
  NodeNames: [plain, silent]
2 slices of every-key:
  FailedAndUnresolvableNodes: {every-key: <string>}
  NodeNames: [plain, silent]
scores:
- {Host: plain, Score: <number>}
- {Host: every-key, Score: <number>}
- {Host: silent, Score: <number>}
HTTP:
  /healthz: 200
  /readyz: 200
  devplugin_scheduler_call_seconds: [histogram, label call, label le]
  devplugin_scheduler_verdicts: [counter, label verdict]
