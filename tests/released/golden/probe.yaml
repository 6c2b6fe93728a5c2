exit code: 1
report:
  version: 1
  passed: false
  hosts: [PEER, SELF]
  results:
  - test: nvlink
    subject: [GPU0, GPU1]
    source: null
    target: null
    status: fail
    gbps: 2600.0
    latency_us: null
    limit: {gbps: 2970.0, set_by: <string>}
    baseline_gbps: 2970.0
    via: null
    reason: <string>
    cure: <string>
  - test: nvlink
    subject: [GPU1, GPU0]
    source: null
    target: null
    status: pass
    gbps: 2970.0
    latency_us: null
    limit: {gbps: 2970.0, set_by: <string>}
    baseline_gbps: 2970.0
    via: null
    reason: <string>
    cure: <string>
  - test: tcp
    subject: []
    source: SELF
    target: PEER
    status: pass
    gbps: null
    latency_us: null
    limit: null
    baseline_gbps: null
    via: null
    reason: <string>
    cure: <string>
  - test: rail
    subject: [rail0]
    source: SELF
    target: PEER
    status: fail
    gbps: null
    latency_us: null
    limit: {gbps: 50.0, set_by: <string>}
    baseline_gbps: null
    via: null
    reason: <string>
    cure: <string>
  - test: rail
    subject: [rail1]
    source: SELF
    target: PEER
    status: skipped
    gbps: null
    latency_us: null
    limit: {gbps: 400.0, set_by: <string>}
    baseline_gbps: null
    via: null
    reason: <string>
    cure: <string>
  - test: rail
    subject: [rail0]
    source: PEER
    target: SELF
    status: pass
    gbps: 48.5
    latency_us: 2.5
    limit: {gbps: 50.0, set_by: <string>}
    baseline_gbps: 49.0
    via: dma-buf
    reason: <string>
    cure: <string>
  notes: [<string>]
says to a peer:
- {type: Hello, protocol: 1, host: SELF, roster: ROSTER}
- {type: Welcome, agreed: true}
- type: Ready
  rails:
    rail0:
      link_layer: infiniband
      limit: {gbps: 400.0, set_by: <string>}
      obstacle: null
    rail1:
      link_layer: infiniband
      limit: {gbps: 400.0, set_by: <string>}
      obstacle: null
- type: Step
  obstacle: {reason: <string>, cure: <string>, skipped: false}
  address: null
- type: Step
  obstacle: {reason: <string>, cure: <string>, skipped: false}
  address: null
- type: Row
  results:
  - test: tcp
    subject: []
    source: SELF
    target: PEER
    status: pass
    gbps: null
    latency_us: null
    limit: null
    baseline_gbps: null
    via: null
    reason: <string>
    cure: <string>
  - test: rail
    subject: [rail0]
    source: SELF
    target: PEER
    status: fail
    gbps: null
    latency_us: null
    limit: {gbps: 50.0, set_by: <string>}
    baseline_gbps: null
    via: null
    reason: <string>
    cure: <string>
  - test: rail
    subject: [rail1]
    source: SELF
    target: PEER
    status: skipped
    gbps: null
    latency_us: null
    limit: {gbps: 400.0, set_by: <string>}
    baseline_gbps: null
    via: null
    reason: <string>
    cure: <string>
says to its child:
- type: Open
  nic: n
  port: 1
  gid_index: 3
  size: 65536
  cpus: [2]
  traffic_class: 4
  gpu: g
- type: Connect
  end: 1
  to:
    lid: 7
    gid: fe80:0000:0000:0000:0000:0000:0000:0001
    mtu: 5
    queue_pairs: [2, 3, 4, 5]
    rkey: 9
    start: 4096
    size: 65536
    mark: AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=
- {type: Write, end: 1, seconds: 0.5}
- {type: Verify, end: 1}
- {type: Close}
- {type: StartCuda, gpu: g}
- {type: Copy, source: a, target: b}
- obstacle: {reason: why, cure: how, skipped: true}
  address:
    lid: 7
    gid: fe80:0000:0000:0000:0000:0000:0000:0001
    mtu: 5
    queue_pairs: [2, 3, 4, 5]
    rkey: 9
    start: 4096
    size: 65536
    mark: AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=
  via: v
  gbps: 1.5
  latency_us: 2.5
