# A Prometheus rule file. It expects the target labels job="devplugin" and `node`.
groups:
  - name: devplugin
    rules:
      - alert: DevpluginDown
        expr: max by (node) (up{job="devplugin"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The plugin on {{ $labels.node }} does not answer.
      - alert: DevpluginNotRegistered
        expr: max by (node, resource) (devplugin_kubelet_watching) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The kubelet on {{ $labels.node }} is not watching {{ $labels.resource }}.
      - alert: DevpluginDeviceUnhealthy
        expr: max by (node, name, reason) (devplugin_device_healthy{reason!="cordoned"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.node }} is out of service: {{ $labels.reason }}."
      - alert: DevpluginDeviceDegraded
        expr: max by (node, name, reason) (devplugin_device_healthy{reason!=""}) == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.node }} is degraded: {{ $labels.reason }}."
      # Not `unavailable`, which is normal on a node with only NICs.
      - alert: DevpluginGpusUnwatched
        expr: max by (node, state) (devplugin_nvml_state{state=~"stalled|released"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: NVML on {{ $labels.node }} is {{ $labels.state }}, so GPU faults go unseen.
      - alert: DevpluginConfigRefused
        expr: min by (node) (devplugin_config_ok) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The plugin on {{ $labels.node }} refused its config and runs an earlier one.
      - alert: DevpluginFallingBack
        expr: sum by (node, cause) (increase(devplugin_fallbacks_total[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "Placements on {{ $labels.node }} keep falling back: {{ $labels.cause }}."
      - alert: DevpluginInternalError
        expr: sum by (node) (increase(devplugin_fallbacks_total{cause="internal_error"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The plugin on {{ $labels.node }} met a bug. Its log has the details.
