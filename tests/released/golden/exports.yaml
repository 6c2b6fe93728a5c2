AffinityLevel:
  is: [dataclass, hashable]
  fields: ['groups tuple[frozenset[str], ...]', name str, requires groups name]
Binder:
  is: [Protocol]
  bind(): [1. request Request, requires request, returns Placement | NoFit]
  methods: [bind()]
Candidate:
  is: [dataclass, hashable]
  fields: [device Device, free int = 1, id str, must_include int = 0, requires device id, total int = 1]
Demand:
  is: [dataclass, hashable]
  fields:
  - candidates tuple[Candidate, ...]
  - requires candidates resource units
  - resource str
  - undivided bool = False
  - units int
  deal(): ['1. chosen Iterable[Candidate]', requires chosen, 'returns dict[str, int]']
  span: int
Device:
  is: [dataclass, hashable]
  fields:
  - id str
  - name str
  - numa_node int | None = None
  - pci_address str | None = None
  - pci_bridges tuple[str, ...] = ()
  - requires id name
Distance:
  is: [int]
  PIX: 1
  PXB: 2
  PHB: 3
  NODE: 4
  SYS: 5
Filter:
  is: [Protocol]
  keep(): [1. candidate Candidate, 2. request Request, requires candidate request, returns bool]
  methods: [keep()]
Gpu:
  is: [Device, dataclass, hashable]
  fields:
  - clique str | None = None
  - cpu_affinity str | None = None
  - id str
  - index int
  - memory_mib int | None = None
  - mig tuple[MigInstance, ...] | None = None
  - minor int | None = None
  - name str
  - numa_node int | None = None
  - pci_address str | None = None
  - pci_bridges tuple[str, ...] = ()
  - product str | None = None
  - requires id index name
LinkLayer:
  is: [str]
  INFINIBAND: infiniband
  ETHERNET: ethernet
Machine:
  is: [dataclass, hashable]
  fields:
  - gpus tuple[Gpu, ...]
  - levels tuple[AffinityLevel, ...]
  - nics tuple[Nic, ...]
  - requires gpus levels nics
  build():
  - 0. gpus Iterable[Gpu] = ()
  - 1. nics Iterable[Nic] = ()
  - distance Callable[[Device, Device], Distance] = a function
  - nvlinks Callable[[Gpu, Gpu], int] = a function
  - requires nothing
  - returns Machine
  derived_levels(): [requires nothing, 'returns tuple[AffinityLevel, ...]']
  devices: Mapping[str, Device]
  distance(): [1. a str, 2. b str, requires a b, returns Distance]
  find(): [1. reference str, requires reference, returns Device | None]
  numa_domain(): [1. device Device, requires device, returns Hashable]
  nvlinks(): [1. a str, 2. b str, requires a b, returns int]
  owners: Mapping[str, str]
MigInstance:
  is: [dataclass, hashable]
  fields: ['capabilities tuple[str, ...] = ()', id str, index int, profile str, requires id index profile]
Nic:
  is: [Device, dataclass, hashable]
  fields:
  - driver str | None = None
  - id str
  - issm tuple[str, ...] = ()
  - model str | None = None
  - name str
  - netdevs tuple[str, ...] = ()
  - numa_node int | None = None
  - pci_address str | None = None
  - pci_bridges tuple[str, ...] = ()
  - ports tuple[Port, ...] = ()
  - requires id name
  - umad tuple[str, ...] = ()
  - uverbs str | None = None
  - vendor str | None = None
  link_layers: frozenset[LinkLayer]
  rate_gbps: float
NoFit:
  is: [dataclass, hashable]
  fields: [reason str, requires reason]
Placement:
  is: [dataclass, hashable]
  fields: ['grants Mapping[str, Mapping[str, int]]', optimal bool = False, requires grants]
Port:
  is: [dataclass, hashable]
  fields:
  - link_layer LinkLayer | None = None
  - number int
  - physical_state str = 'LinkUp'
  - rate_gbps float = 0
  - requires number
  - state str = 'ACTIVE'
  active: bool
Request:
  is: [dataclass, hashable]
  fields:
  - demands tuple[Demand, ...]
  - idle frozenset[str] = frozenset()
  - machine Machine
  - requires demands machine
  - siblings frozenset[str] = frozenset()
SortKey: float | str | tuple['SortKey', ...]
Sorter:
  is: [Protocol]
  key():
  - 1. candidate Candidate
  - 2. request Request
  - requires candidate request
  - returns float | str | tuple[float | str | tuple[ForwardRef('SortKey'), ...], ...]
  methods: [key()]
