{{- $metadata := include "devplugin.metadata" . | fromYaml }}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- merge (dict "labels" (deepCopy (.Values.podMonitor.labels | default dict))) $metadata | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "devplugin.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - interval: {{ .Values.podMonitor.interval }}
      # `namespace` and `pod` on a device's series name its holder, not the plugin.
      honorLabels: true
      {{- if not .Values.hostNetwork }}
      port: metrics
      {{- end }}
      relabelings:
        - {targetLabel: job, replacement: devplugin}
        - {targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        {{- if .Values.hostNetwork }}
        # The pod declares no port, so add it: to an IPv4 address, then to an IPv6 one.
        - {targetLabel: __address__, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", replacement: "$1:{{ .Values.port }}"}
        - {targetLabel: __address__, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", replacement: "[$1]:{{ .Values.port }}"}
        {{- end }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (dict "labels" (deepCopy (.Values.alerts.labels | default dict))) $metadata | toYaml | nindent 2 }}
spec:
  {{- $docs := .Values.alerts.docsUrl | default "docs" | trimSuffix "/" }}
  {{- .Files.Get "files/alerts.yaml" | replace "runbook_url: docs" (print "runbook_url: " $docs) | trim | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge (dict "name" (print $metadata.name "-dashboard") "labels" (deepCopy (.Values.dashboard.labels | default dict))) $metadata | toYaml | nindent 2 }}
data:
  devplugin.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
