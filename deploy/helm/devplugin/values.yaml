# For a parent chart's `condition: devplugin.enabled`. A default here would outrank the parent's tags.
# enabled: true

# In place of `devplugin` in names and selectors; and in place of RELEASE-devplugin in names.
# Choose them at the install, since a selector cannot change.
nameOverride: ""
fullnameOverride: ""
# On every object and pod, and in no selector. A change replaces the pods.
commonLabels: {}

# No image is published: build one and name it here (docs/install.md).
image:
  repository: localhost/devplugin
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:…, in place of the tag; the other images take one too
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Configs by name (docs/configuration.md). A node's label `devplugin/config` picks one, and a node
# without it gets `default`. An edit restarts nothing, unless it changes what the pod must mount.
configs:
  default:
    version: 1
    nics:
      include: [rails]

# Before an upgrade changes anything, a Job runs `devplugin config check` on the new configs and stages.
configCheck:
  enabled: true

# Python modules by name, as in `--set-file stages.tenants=tenants.py`. A config then names a stage as
# `tenants:ClassName` (docs/strategies.md). They run as the plugin, and a change replaces its pods.
stages: {}

# How pods get devices: `device-plugin`, or `dra` for ResourceClaims (docs/dra.md).
api: device-plugin
dra:
  # Keeps the driver's mounts and rights under `device-plugin`, or pods with claims could not end.
  # `auto` keeps them if the installed release has them, which `helm template` cannot tell.
  finishClaims: auto

# Offer nothing, and judge the placements that another plugin makes (docs/migration.md).
shadow: false

# A built-in machine, such as hgx-h100, to offer on every node in place of its own hardware.
# For trials only: pods get the names of devices that do not exist.
topology: ""
# On cloud VMs, the host path of the provider's NCCL topology XML (docs/machines.md).
# The pod does not start on a node that lacks the file.
ncclTopologyFile: ""

# The RuntimeClass of NVIDIA's container toolkit, usually `nvidia`. That runtime gives the pod NVML
# and the right to open the GPUs. Leave it empty where it is the default runtime.
runtimeClassName: ""
# A host folder to load NVML from, such as /run/nvidia/driver, in place of the runtime's copy.
# It gives no right to open the GPUs: that takes the runtime, or `privileged`.
driverRoot: ""
# Only for hosts where the runtime cannot grant the GPUs (docs/security.md).
privileged: false
# Lets the pod list MIG instances, which takes SYS_ADMIN. A config with `gpus.mig` needs it,
# or `privileged` where container toolkit 1.18.0 to 1.20.0 ignores it (docs/install.md).
migMonitor: false
# Of the plugin's and the doctor's pods. Under crun before 1.26, NVIDIA's hooks fail on a read-only
# root. `auto` is false on OpenShift, and true elsewhere.
readOnlyRootFilesystem: auto
# Where SELinux enforces, ordinary containers may not connect to the kubelet's sockets.
seLinuxOptions:
  type: spc_t
# Of the plugin's and the doctor's pods and containers, merged over the chart's own (docs/security.md).
podSecurityContext: {}
securityContext: {}

# The kubelet's --root-dir, which holds pod-resources/ and plugins_registry/.
kubeletDir: /var/lib/kubelet
# A stock kubelet keeps this path whatever its --root-dir.
devicePluginDir: /var/lib/kubelet/device-plugins
# On the host, so that faults and the last good config outlive the pod.
stateDir: /var/lib/devplugin

# These folders are mounted if DRA or one of `configs` uses CDI, or a pool has `multus`. `always` is for
# configs that reach the ConfigMap in another way.
cdi:
  always: false
  dirs: [/etc/cdi, /var/run/cdi]  # the runtime's; specs are written to the last
multus:
  always: false
  devinfoDir: /var/run/k8s.cni.cncf.io/devinfo/dp

# Sets locked memory and near CPUs through the container runtime, as each config's `nri` says
# (docs/nri.md). The socket is root on the node, and the pod also joins the host's PID namespace.
nri:
  enabled: false
  socket: /var/run/nri/nri.sock

# For configs with a pool of `mode: mps` (docs/sharing.md). Such a config needs `daemon`: `chart` runs
# NVIDIA's MPS control daemon, privileged, on that config's nodes; `external` leaves that to you.
mps:
  daemon: ""
  image:
    repository: nvcr.io/nvidia/k8s-device-plugin
    tag: v0.20.0
    pullPolicy: IfNotPresent
  resources: {}

# A privileged init container waits for the GPU Operator's toolkit, and has the host's nvidia-ctk
# write the GPUs' CDI specs. deploy/presets/gpu-operator.yaml sets this, and what goes with it.
gpuOperator:
  enabled: false
  toolkitDir: /usr/local/nvidia/toolkit  # searched before the usual folders

hostNetwork: false
# For /metrics and the probes.
port: 9410
exposePodNames: false
logFormat: text
logLevel: info

# With no nodeSelector, affinity or topology, the pods run on nodes that are labelled as having an
# NVIDIA GPU. The label `devplugin/enabled`, true or false, overrules that. A pod with nothing to
# offer is never ready, so nodes that the GPU Operator keeps for VMs are left out, under its preset too.
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical

# The plugin's DaemonSet's. By default one node at a time runs its new pod beside the old one, and
# `rollingUpdate: {maxSurge: 10%}` takes more. With `maxUnavailable` or `type: OnDelete` the old pod
# stops first, and a pod that arrives in the gap can fail.
updateStrategy: {}

# The memory is shared with the NVML and strategy processes. There is no CPU limit, because the
# kubelet admits no pod while it waits for a throttled answer.
resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi

podAnnotations: {}
podLabels: {}
extraArgs: []  # after `serve`
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# What each plugin writes about its node (docs/scheduling.md). Any of the four needs Kubernetes 1.30,
# for the admission policy that confines the writes; so do `extender` and `scheduler`.
publish:
  report: false  # `extender` and `scheduler` turn it on
  labels: false
  topology: false  # needs the NodeResourceTopology CRD
  condition: false  # the Node condition DeviceUnhealthy
  # The report and the topology read this host file, by default config.yaml in `kubeletDir`.
  # The pod does not start on a node that lacks it.
  kubeletConfig: ""
  # The kubelets' settings, if that file does not have them. With a policy, it is not mounted.
  topologyManager:
    policy: ""
    scope: ""

# An extender for the cluster's own scheduler, which you must point at it (docs/scheduling.md).
extender:
  enabled: false
  port: 9411
  clusterIP: ""  # a fixed address, for a scheduler that cannot use the cluster's DNS
  allowFrom: []  # NetworkPolicy peers, the scheduler among them; with none, anyone may call
  resources:  # of the second scheduler's extender too
    requests:
      cpu: 500m
      memory: 256Mi
    limits:
      memory: 2Gi

# A second kube-scheduler with an extender of its own, for pods that name it in `schedulerName`.
scheduler:
  enabled: false
  schedulerName: devplugin
  forResources: []  # give it every new pod with a limit that starts so, such as [nvidia.com/, rdma/]
  image:
    repository: registry.k8s.io/kube-scheduler
    tag: ""  # the cluster's version at the time of the install or upgrade
    pullPolicy: IfNotPresent
  port: 9413
  extenderPort: 9412
  allowFrom: []  # NetworkPolicy peers that may call its extender too, such as Prometheus
  resources:
    requests:
      cpu: 100m
      memory: 256Mi

# The extenders and the second scheduler. The config check takes all but the network and the priority.
controlPods:
  hostNetwork: false
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  podSecurityContext: {}
  securityContext: {}

# A pod beside each plugin runs `devplugin doctor` once a boot, and keeps the report in its log.
doctor:
  enabled: false
  waitSeconds: 600  # for the driver, the fabric and the links of a node that is starting
  resources:
    requests:
      cpu: 10m
      memory: 32Mi
    limits:
      memory: 2Gi

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  docsUrl: ""  # where you serve docs/, for each `runbook_url`; without it they are relative
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
