report:
  version: 1
  time: <string>
  exit_code: 1
  gpus: [NVIDIA H100, NVIDIA H100]
  ports:
  - {nic: nic_0, port: 1, state: ACTIVE, physical_state: LinkUp, link_layer: infiniband, rate_gbps: 400.0, offered: true}
  - {nic: nic_1, port: 1, state: ACTIVE, physical_state: LinkUp, link_layer: infiniband, rate_gbps: 400.0, offered: true}
  - {nic: nic_2, port: 1, state: ACTIVE, physical_state: LinkUp, link_layer: infiniband, rate_gbps: 200.0, offered: true}
  - {nic: nic_3, port: 1, state: ACTIVE, physical_state: LinkUp, link_layer: ethernet, rate_gbps: 100.0, offered: true}
  - {nic: nic_3, port: 2, state: DOWN, physical_state: Polling, link_layer: ethernet, rate_gbps: 0.0, offered: true}
checks:
- cuda.peer-access
- cuda.start
- gpu.driver
- gpu.fabric
- gpu.faults
- gpu.imex
- gpu.nvlinks
- gpudirect.acs
- gpudirect.gdrdrv
- gpudirect.near-nic
- gpudirect.pcie-link
- gpudirect.peer-memory
- gpudirect.topology
- kube.dev-char
- kube.permissions
- kube.pod-resources
- kube.rivals
- kube.socket
- net.ib-hca
- net.interfaces
- net.socket-ifname
- plugin.warnings
- rdma.device-nodes
- rdma.errors
- rdma.gids
- rdma.link-layer
- rdma.memlock
- rdma.netns
- rdma.ports
- rdma.rate
a check that fails:
  id: rdma.device-nodes
  status: fail
  findings: [{status: fail, seen: <string>, cure: <string>, subjects: [nic_0], applies: true}]
lost from doctor.json: []
exit code from doctor.json: 1
