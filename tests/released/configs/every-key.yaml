# Every key of the release, for the machine in rig.py.
version: 1
strategy: lowest
strategies:
  lowest:
    sorters: [index]
    binder: first-fit
  picky:
    filters:
      - {name: link-layer, options: {layer: infiniband}}
      - {name: min-rate, options: {gbps: 300}}
      - {name: numa-nodes, options: {nodes: [0]}}
      - near-nic
      - room
    sorters: [fastest, least-used, tightest, {name: index, options: {reverse: true}}]
    binder: {name: first-fit, options: {}}
affinityLevels:
  - pcie_switch
  - {name: tray, groups: [[GPU0, GPU2], [GPU1, GPU3]]}
  - nvlink_island
  - numa_node
gpus:
  enabled: true
  resource: example.com/gpu
  strategy: affinity
  mig: mixed
  timeSlicing:
    - {resource: nvidia.com/mig-1g.10gb, replicas: 2, rename: true, refuseMoreThanOne: true, policy: packed}
  memory: {devices: [GPU4], resource: example.com/memory, unitMiB: 20480}
  handover:
    via: [envvar]
    ids: index
    deviceSpecs: true
    deviceRoot: /run/nvidia/driver
    gds: true
    gdrcopy: true
    imex: true
    cdiVendor: example.com
    cdiAnnotationPrefix: example.com/
nics:
  enabled: true
  include:
    - rails
  exclude:
    - name: [none]
      netdev: [none]
      pciAddress: ["0000:ff:00.0"]
      vendor: [ffff]
      model: [ffff]
      driver: [none]
      linkLayer: [ethernet]
      minRateGbps: 1
      maxRateGbps: 2
  pools:
    - {resource: example.com/own, mode: exclusive, include: [{name: [nic_1]}], strategy: spread, multus: true}
    - {resource: example.com/near, mode: pool, shares: 2, near: true, exclude: [{name: [none]}]}
    - {resource: example.com/all, mode: pool, shares: 2}
    - {resource: example.com/netdev, mode: shared, shares: 2, include: [{netdev: [net0]}]}
    - {resource: example.com/address, mode: shared, shares: 1, include: [{pciAddress: ["0000:34:*"]}]}
    - {resource: example.com/vendor, mode: shared, shares: 1, include: [{vendor: ["8086"]}]}
    - {resource: example.com/model, mode: shared, shares: 1, include: [{model: [101b]}]}
    - {resource: example.com/driver, mode: shared, shares: 1, exclude: [{driver: [ice]}]}
    - {resource: example.com/layer, mode: shared, shares: 1, include: [{linkLayer: [ethernet]}]}
    - {resource: example.com/rate, mode: shared, shares: 1, include: [{minRateGbps: 150, maxRateGbps: 300}]}
  accompany:
    enabled: true
    include: [{driver: [mlx5_core]}]
    exclude: [{name: [nic_1]}]
  via: device-specs
  umad: true
  issm: true
  env: {nccl: false, ucx: true, nvshmem: true}
health:
  holdDownSeconds: 300
  maxHoldDownSeconds: 900
  portDown: unhealthy
  cordon: [nic_2]
  xids: {ignore: [119], hold: [13], reset: [31], unknown: ignore}
