# Each Ethernet NIC or VF goes to one pod, for Multus to move into it.
configs:
  default:
    version: 1
    nics:
      include: [{linkLayer: ethernet}]
      exclude: [{netdev: eno*}]  # never the node's own interface: the pod would take it away
      pools:
        - {resource: rdma/roce, multus: true}
