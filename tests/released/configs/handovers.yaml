# Configs that one plugin serves in turn, each with the limits of the pods that then come and go.
# Each has a resource that the one before lacks, which shows when it is in force.
defaults:
  config: {version: 1}
  pods: [{nvidia.com/gpu: 2, rdma/hca: 2}]
volume-mounts:
  config:
    gpus: {resource: example.com/mounted, handover: {via: [volume-mounts], imex: true}}
    nics: {enabled: false}
  pods: [{example.com/mounted: 2}]
time-slicing:
  config:
    gpus: {timeSlicing: [{replicas: 2, rename: true}]}
    nics: {include: [{vendor: [15b3]}], exclude: [{name: [nic_1]}]}
  pods: [{nvidia.com/gpu.shared: 12}]
mig-single:
  config:
    gpus: {resource: example.com/mig, mig: single}
  pods: [{example.com/mig: 1}]
no-gpus:
  config:
    gpus: {enabled: false}
    nics: {pools: [{resource: example.com/pool, mode: pool, shares: 2}]}
  pods: [{example.com/pool: 1}]
cdi-cri:
  config:
    gpus: {handover: {via: [cdi-cri], gds: true, gdrcopy: true, imex: true}}
    nics: {via: cdi-cri, pools: [{multus: true, include: [{name: [nic_0]}]}]}
  pods: [{nvidia.com/gpu: 1, rdma/hca: 1}]
cdi-annotations:
  config:
    gpus:
      resource: example.com/annotated
      handover:
        via: [cdi-annotations, envvar]
        ids: index
        cdiVendor: example.com
        cdiAnnotationPrefix: example.com/
    nics: {via: cdi-annotations}
  pods: [{example.com/annotated: 1, rdma/hca: 1}]
every-key:  # the config is every-key.yaml
  pods:
    - {example.com/gpu: 1}
    - {nvidia.com/mig-1g.10gb.shared: 1, example.com/own: 1}
    - {example.com/memory: 2, example.com/netdev: 1}
    - {example.com/all: 1}
