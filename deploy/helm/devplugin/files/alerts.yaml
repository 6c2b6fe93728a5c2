# A Prometheus rule file. It expects the target labels job="devplugin" and `node`.
# A node that boots may take ten minutes to have its driver, fabric and links, hence `for: 15m`.
groups:
  - name: devplugin
    rules:
      - alert: DevpluginDown
        expr: max by (node) (up{job="devplugin"}) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The plugin on {{ $labels.node }} does not answer.
          runbook_url: docs/troubleshooting.md#devplugindown
      - alert: DevpluginNotRegistered
        expr: max by (node, resource) (devplugin_kubelet_watching) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The kubelet on {{ $labels.node }} is not watching {{ $labels.resource }}.
          runbook_url: docs/troubleshooting.md#devpluginnotregistered
      - alert: DevpluginDeviceUnhealthy
        expr: max by (node, name, reason) (devplugin_device_healthy{reason!~"cordoned|held_elsewhere"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.node }} is out of service: {{ $labels.reason }}."
          runbook_url: docs/troubleshooting.md#devplugindeviceunhealthy
      # Not `port_down`, which is normal on a card with an uncabled port.
      - alert: DevpluginDeviceDegraded
        expr: max by (node, name, reason) (devplugin_device_healthy{reason!="", reason!~"cordoned|held_elsewhere|port_down"}) == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.node }} is degraded: {{ $labels.reason }}."
          runbook_url: docs/troubleshooting.md#devplugindevicedegraded
      # Not `unavailable`, which is normal on a node with only NICs, or `released`, which ends by itself.
      - alert: DevpluginGpusUnwatched
        expr: max by (node, state) (devplugin_nvml_state{state="stalled"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: NVML on {{ $labels.node }} is {{ $labels.state }}, so GPU faults go unseen.
          runbook_url: docs/troubleshooting.md#devplugingpusunwatched
      # For the causes that have no alert of their own, such as GPUs that NVML has never listed.
      - alert: DevpluginNotReady
        expr: >-
          max by (node) (devplugin_ready) == 0
          unless on (node) (devplugin_kubelet_watching == 0 or devplugin_nvml_state{state="stalled"} == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The plugin on {{ $labels.node }} is not Ready, and its devices may be unwatched.
          runbook_url: docs/troubleshooting.md#devpluginnotready
      # In an upgrade, the old pod may refuse what the new one accepts.
      - alert: DevpluginConfigRefused
        expr: max by (node) (devplugin_config_ok) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The plugin on {{ $labels.node }} refused its config and runs an earlier one.
          runbook_url: docs/troubleshooting.md#devpluginconfigrefused
      - alert: DevpluginNriDisconnected
        expr: max by (node) (devplugin_nri_connected) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Containers on {{ $labels.node }} start without their locked memory and near CPUs.
          runbook_url: docs/troubleshooting.md#devpluginnridisconnected
      # The counter counts calls, two for a pod with GPUs and NICs. So this bears one such pod, and
      # three without a spec, which may be static.
      - alert: DevpluginFallingBack
        expr: >-
          sum by (node, cause) (increase(devplugin_fallbacks_total{cause=~"no_pod_resources|strategy_failed|strategy_overran"}[30m])) > 3
          or sum by (node, cause) (increase(devplugin_fallbacks_total{cause="no_pod_spec"}[30m])) > 7
        labels: {severity: warning}
        annotations:
          summary: "Placements on {{ $labels.node }} keep falling back: {{ $labels.cause }}."
          runbook_url: docs/troubleshooting.md#devpluginfallingback
      - alert: DevpluginInternalError
        expr: sum by (node) (increase(devplugin_fallbacks_total{cause="internal_error"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The plugin on {{ $labels.node }} met a bug. Its log has the details.
          runbook_url: docs/troubleshooting.md#devplugininternalerror
