devplugin:
  --version: [default False, switch]
  --help: [-h, default False, switch]
  required: 0
devplugin serve:
  --config: [$DEVPLUGIN_CONFIG, default None, path]
  --config-map: [$DEVPLUGIN_CONFIG_MAP, default None, text]
  --topology: [$DEVPLUGIN_TOPOLOGY, default None, text]
  --sysfs-root: [$DEVPLUGIN_SYSFS_ROOT, default /sys, path]
  --dev-root: [$DEVPLUGIN_DEV_ROOT, default /dev, path]
  --driver-root: [$DEVPLUGIN_DRIVER_ROOT, default /, path]
  --nccl-topology: [$DEVPLUGIN_NCCL_TOPOLOGY, default None, path]
  --kubelet-dir: [$DEVPLUGIN_KUBELET_DIR, default /var/lib/kubelet, path]
  --state-dir: [$DEVPLUGIN_STATE_DIR, default /var/lib/devplugin, path]
  --cdi-dir: [$DEVPLUGIN_CDI_DIR, default /etc/cdi /var/run/cdi, path, repeats]
  --devinfo-dir: [$DEVPLUGIN_DEVINFO_DIR, default /var/run/k8s.cni.cncf.io/devinfo/dp, path]
  --listen: [$DEVPLUGIN_LISTEN, default None, text]
  --expose-pod-names: [$DEVPLUGIN_EXPOSE_POD_NAMES, default False, switch]
  --shadow: [$DEVPLUGIN_SHADOW, default False, switch]
  --kubeconfig: [$DEVPLUGIN_KUBECONFIG, default None, path]
  --node-name: [$DEVPLUGIN_NODE_NAME, default None, text]
  --publish-report: [$DEVPLUGIN_PUBLISH_REPORT, default False, switch]
  --publish-labels: [$DEVPLUGIN_PUBLISH_LABELS, default False, switch]
  --publish-topology: [$DEVPLUGIN_PUBLISH_TOPOLOGY, default False, switch]
  --kubelet-config: [$DEVPLUGIN_KUBELET_CONFIG, default None, path]
  --topology-manager-policy:
  - $DEVPLUGIN_TOPOLOGY_MANAGER_POLICY
  - =best-effort
  - =none
  - =restricted
  - =single-numa-node
  - any case
  - default None
  --topology-manager-scope: [$DEVPLUGIN_TOPOLOGY_MANAGER_SCOPE, =container, =pod, any case, default None]
  --log-format: [$DEVPLUGIN_LOG_FORMAT, =json, =text, default text]
  --log-level: [$DEVPLUGIN_LOG_LEVEL, =debug, =error, =info, =warning, default info]
  --help: [-h, default False, switch]
  required: 0
devplugin demo:
  --topology: [$DEVPLUGIN_TOPOLOGY, default hgx-h100, text]
  --strategy: [$DEVPLUGIN_STRATEGY, =affinity, =first-fit, =spread, =topology, any case, default topology]
  --help: [-h, default False, switch]
  required: 0
devplugin topo:
  --config: [$DEVPLUGIN_CONFIG, default None, path]
  --topology: [$DEVPLUGIN_TOPOLOGY, default None, text]
  --sysfs-root: [$DEVPLUGIN_SYSFS_ROOT, default /sys, path]
  --dev-root: [$DEVPLUGIN_DEV_ROOT, default /dev, path]
  --driver-root: [$DEVPLUGIN_DRIVER_ROOT, default /, path]
  --nccl-topology: [$DEVPLUGIN_NCCL_TOPOLOGY, default None, path]
  --output: [$DEVPLUGIN_OUTPUT, -o, =json, =svg, =text, any case, default text]
  --highlight: [$DEVPLUGIN_HIGHLIGHT, default None, repeats, text]
  --help: [-h, default False, switch]
  required: 0
devplugin explain:
  --gpus: [$DEVPLUGIN_GPUS, default 0, integer, min 0]
  --nics: [$DEVPLUGIN_NICS, default 0, integer, min 0]
  --limit: [$DEVPLUGIN_LIMIT, default None, repeats, text]
  --busy: [$DEVPLUGIN_BUSY, default None, repeats, text]
  --strategy: [$DEVPLUGIN_STRATEGY, default None, text]
  --config: [$DEVPLUGIN_CONFIG, default None, path]
  --topology: [$DEVPLUGIN_TOPOLOGY, default None, text]
  --sysfs-root: [$DEVPLUGIN_SYSFS_ROOT, default /sys, path]
  --dev-root: [$DEVPLUGIN_DEV_ROOT, default /dev, path]
  --driver-root: [$DEVPLUGIN_DRIVER_ROOT, default /, path]
  --nccl-topology: [$DEVPLUGIN_NCCL_TOPOLOGY, default None, path]
  --output: [$DEVPLUGIN_OUTPUT, -o, =json, =svg, =text, any case, default text]
  --help: [-h, default False, switch]
  required: 0
devplugin status:
  --state-dir: [$DEVPLUGIN_STATE_DIR, default /var/lib/devplugin, path]
  --output: [$DEVPLUGIN_OUTPUT, -o, =json, =text, any case, default text]
  --help: [-h, default False, switch]
  required: 0
devplugin clear:
  --state-dir: [$DEVPLUGIN_STATE_DIR, default /var/lib/devplugin, path]
  --help: [-h, default False, switch]
  argument 0: [default None, text]
  required: 1
devplugin nvml:
  --help: [-h, default False, switch]
  required: 0
devplugin nvml release:
  --for: [$DEVPLUGIN_FOR, default 600, integer, max 86400, min 1]
  --state-dir: [$DEVPLUGIN_STATE_DIR, default /var/lib/devplugin, path]
  --help: [-h, default False, switch]
  required: 0
devplugin nvml resume:
  --state-dir: [$DEVPLUGIN_STATE_DIR, default /var/lib/devplugin, path]
  --help: [-h, default False, switch]
  required: 0
devplugin config:
  --help: [-h, default False, switch]
  required: 0
devplugin config check:
  --help: [-h, default False, switch]
  argument 0: [default None, path]
  required: 1
devplugin config import:
  --help: [-h, default False, switch]
  argument 0: [default None, path, repeats]
  required: 1
devplugin config schema:
  --help: [-h, default False, switch]
  required: 0
devplugin doctor:
  --config: [$DEVPLUGIN_CONFIG, default None, path]
  --config-map: [$DEVPLUGIN_CONFIG_MAP, default None, text]
  --topology: [$DEVPLUGIN_TOPOLOGY, default None, text]
  --sysfs-root: [$DEVPLUGIN_SYSFS_ROOT, default /sys, path]
  --dev-root: [$DEVPLUGIN_DEV_ROOT, default /dev, path]
  --driver-root: [$DEVPLUGIN_DRIVER_ROOT, default /, path]
  --nccl-topology: [$DEVPLUGIN_NCCL_TOPOLOGY, default None, path]
  --proc-root: [$DEVPLUGIN_PROC_ROOT, default /proc, path]
  --kubelet-dir: [$DEVPLUGIN_KUBELET_DIR, default /var/lib/kubelet, path]
  --state-dir: [$DEVPLUGIN_STATE_DIR, default /var/lib/devplugin, path]
  --kubeconfig: [$DEVPLUGIN_KUBECONFIG, default None, path]
  --node-name: [$DEVPLUGIN_NODE_NAME, default None, text]
  --cuda: [$DEVPLUGIN_CUDA, =all, =free, =none, any case, default free]
  --timeout: [$DEVPLUGIN_TIMEOUT, default 60.0, float]
  --wait: [$DEVPLUGIN_WAIT, default 0.0, float]
  --once-per-boot: [$DEVPLUGIN_ONCE_PER_BOOT, default False, switch]
  --stay: [$DEVPLUGIN_STAY, default False, switch]
  --verbose: [$DEVPLUGIN_VERBOSE, -v, default False, switch]
  --output: [$DEVPLUGIN_OUTPUT, -o, =json, =text, any case, default text]
  --help: [-h, default False, switch]
  required: 0
devplugin probe:
  --tests: [$DEVPLUGIN_TESTS, 'default loopback,nvlink,gpudirect', repeats, text]
  --devices: [$DEVPLUGIN_DEVICES, default None, repeats, text]
  --include-held: [$DEVPLUGIN_INCLUDE_HELD, default False, switch]
  --peers: [$DEVPLUGIN_PEERS, default None, repeats, text]
  --self: [$DEVPLUGIN_SELF, default None, text]
  --rails: [$DEVPLUGIN_RAILS, default None, repeats, text]
  --gid-index: [$DEVPLUGIN_GID_INDEX, default None, integer, max 255, min 0]
  --traffic-class: [$DEVPLUGIN_TRAFFIC_CLASS, default 0, integer, max 255, min 0]
  --baseline: [$DEVPLUGIN_BASELINE, default None, path]
  --save: [$DEVPLUGIN_SAVE, default None, path]
  --min-of-limit: [$DEVPLUGIN_MIN_OF_LIMIT, default 0.8, float, max 1, min 0]
  --min-of-baseline: [$DEVPLUGIN_MIN_OF_BASELINE, default 0.9, float, max 1, min 0]
  --seconds: [$DEVPLUGIN_SECONDS, default 1, float, max 60, min 0.01]
  --timeout: [$DEVPLUGIN_TIMEOUT, default 60, float, max 3600, min 1]
  --wait: [$DEVPLUGIN_WAIT, default 120, float, max 86400, min 0]
  --deadline: [$DEVPLUGIN_DEADLINE, default 3600, float, max 86400, min 0]
  --kubelet-dir: [$DEVPLUGIN_KUBELET_DIR, default /var/lib/kubelet, path]
  --state-dir: [$DEVPLUGIN_STATE_DIR, default /var/lib/devplugin, path]
  --topology: [$DEVPLUGIN_TOPOLOGY, default None, text]
  --sysfs-root: [$DEVPLUGIN_SYSFS_ROOT, default /sys, path]
  --dev-root: [$DEVPLUGIN_DEV_ROOT, default /dev, path]
  --driver-root: [$DEVPLUGIN_DRIVER_ROOT, default /, path]
  --proc-root: [$DEVPLUGIN_PROC_ROOT, default /proc, path]
  --nccl-topology: [$DEVPLUGIN_NCCL_TOPOLOGY, default None, path]
  --output: [$DEVPLUGIN_OUTPUT, -o, =json, =text, any case, default text]
  --help: [-h, default False, switch]
  required: 0
devplugin scheduler:
  --listen: [$DEVPLUGIN_LISTEN, 'default 127.0.0.1:9411', text]
  --kubeconfig: [$DEVPLUGIN_KUBECONFIG, default None, path]
  --log-format: [$DEVPLUGIN_LOG_FORMAT, =json, =text, default text]
  --log-level: [$DEVPLUGIN_LOG_LEVEL, =debug, =error, =info, =warning, default info]
  --help: [-h, default False, switch]
  required: 0
devplugin nodes:
  --kubeconfig: [$DEVPLUGIN_KUBECONFIG, default None, path]
  --by:
  - $DEVPLUGIN_BY
  - default topology.kubernetes.io/zone,topology.kubernetes.io/rack,nvidia.com/gpu.clique
  - text
  --gpus: [$DEVPLUGIN_GPUS, default 0, integer, max 1.04858e+06, min 0]
  --nics: [$DEVPLUGIN_NICS, default 0, integer, max 1.04858e+06, min 0]
  --require: [$DEVPLUGIN_REQUIRE, 'default ', text]
  --pod: [$DEVPLUGIN_POD, default None, text]
  --output: [$DEVPLUGIN_OUTPUT, -o, =json, =text, any case, default text]
  --help: [-h, default False, switch]
  required: 0
