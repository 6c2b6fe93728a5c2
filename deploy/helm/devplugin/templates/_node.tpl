{{/* What the plugin's pod and the doctor's share, so that both see a node alike. */}}

{{- define "devplugin.nodePod" -}}
{{- $hardware := not .Values.topology -}}
{{- /* The GPU Operator gives this label only to nodes whose GPUs go to VMs, whole or as vGPUs. */ -}}
{{- $notForVms := "{key: nvidia.com/gpu.deploy.sandbox-validator, operator: DoesNotExist}" -}}
serviceAccountName: {{ include "devplugin.name" . }}
# A Service named devplugin would otherwise set DEVPLUGIN_* variables.
enableServiceLinks: false
{{- with and $hardware .Values.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- if .Values.hostNetwork }}
hostNetwork: true
{{- end }}
{{- with .Values.podSecurityContext }}
securityContext:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
nodeSelector:
  {{- merge (dict) (.Values.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 2 }}
{{- if .Values.affinity }}
affinity:
  {{- toYaml .Values.affinity | nindent 2 }}
{{- else if and $hardware (not .Values.nodeSelector) }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: devplugin/enabled, operator: In, values: ["true"]}
        {{- range list "nvidia.com/gpu.present" "feature.node.kubernetes.io/pci-10de.present" "feature.node.kubernetes.io/pci-0302_10de.present" }}
        - matchExpressions:
            - {key: {{ . }}, operator: In, values: ["true"]}
            - {key: devplugin/enabled, operator: NotIn, values: ["false"]}
            - {{ $notForVms }}
        {{- end }}
{{- else if .Values.gpuOperator.enabled }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {{ $notForVms }}
{{- end }}
{{- with .Values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "devplugin.nodeEnv" -}}
{{- $name := include "devplugin.name" . -}}
{{- $hardware := not .Values.topology -}}
{{- $driverRoot := and $hardware .Values.driverRoot -}}
- name: DEVPLUGIN_NODE_NAME
  valueFrom:
    fieldRef: {fieldPath: spec.nodeName}
- {name: DEVPLUGIN_CONFIG, value: /etc/devplugin}
- {name: DEVPLUGIN_CONFIG_MAP, value: "{{ .Release.Namespace }}/{{ $name }}"}
{{- if $hardware }}
- {name: DEVPLUGIN_SYSFS_ROOT, value: /host/sys}
# Not /dev, where the plugin would try to open the NICs, which this pod may not do.
- {name: DEVPLUGIN_DEV_ROOT, value: /host/dev}
{{- if $driverRoot }}
- {name: DEVPLUGIN_DRIVER_ROOT, value: /host/driver}
{{- end }}
# NVIDIA's runtime then adds NVML and the GPUs' nodes, and lets the pod open them.
- {name: NVIDIA_VISIBLE_DEVICES, value: {{ if and $driverRoot .Values.privileged }}void{{ else }}all{{ end }}}
{{- if (include "devplugin.needs" . | fromJson).mig }}
- {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
{{- end }}
{{- else }}
- {name: DEVPLUGIN_TOPOLOGY, value: {{ quote .Values.topology }}}
{{- end }}
{{- with and $hardware .Values.ncclTopologyFile }}
- {name: DEVPLUGIN_NCCL_TOPOLOGY, value: /host/nccl-topology.xml}
{{- end }}
{{- end -}}

{{/* Not all of /sys: a read-only mount leaves the mounts below it, such as cgroups, writable. */}}
{{- define "devplugin.sysfs" -}}
bus class devices module
{{- end -}}

{{- define "devplugin.nodeMounts" -}}
{{- $hardware := not .Values.topology -}}
{{- $driverRoot := and $hardware .Values.driverRoot -}}
{{- $sysfs := include "devplugin.sysfs" . | splitList " " -}}
- {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
- {name: state, mountPath: /var/lib/devplugin}
- {name: config, mountPath: /etc/devplugin, readOnly: true}
{{- if .Values.stages }}
{{ include "devplugin.stagesMount" . }}
{{- end }}
{{- if $hardware }}
{{- range $sysfs }}
- {name: sys-{{ . }}, mountPath: /host/sys/{{ . }}, readOnly: true}
{{- end }}
# All of /dev, because /dev/infiniband is made anew when the RDMA drivers reload.
- {name: dev, mountPath: /host/dev, readOnly: true}
- {name: blank, mountPath: /host/dev/pts, readOnly: true}
- {name: blank, mountPath: /host/dev/shm, readOnly: true}
{{- end }}
{{- if $driverRoot }}
# A driver container may mount its files there after this pod has started.
- {name: driver, mountPath: /host/driver, readOnly: true, mountPropagation: HostToContainer}
{{- end }}
{{- with and $hardware .Values.ncclTopologyFile }}
- {name: nccl-topology, mountPath: /host/nccl-topology.xml, readOnly: true}
{{- end }}
{{- end -}}

{{- define "devplugin.nodeVolumes" -}}
{{- $hardware := not .Values.topology -}}
{{- $driverRoot := and $hardware .Values.driverRoot -}}
{{- $sysfs := include "devplugin.sysfs" . | splitList " " -}}
- name: device-plugins
  hostPath: {path: {{ quote .Values.devicePluginDir }}, type: Directory}
- name: pod-resources
  hostPath: {path: {{ printf "%s/pod-resources" .Values.kubeletDir | clean | quote }}, type: Directory}
- name: state
  hostPath: {path: {{ quote .Values.stateDir }}, type: DirectoryOrCreate}
- name: config
  configMap: {name: {{ include "devplugin.name" . }}}
{{- if .Values.stages }}
- name: devplugin-stages
  configMap: {name: {{ include "devplugin.stagesName" . }}}
{{- end }}
{{- if $hardware }}
{{- range $sysfs }}
- name: sys-{{ . }}
  hostPath: {path: /sys/{{ . }}, type: Directory}
{{- end }}
- name: dev
  hostPath: {path: /dev, type: Directory}
- name: blank
  emptyDir: {}
{{- end }}
{{- with $driverRoot }}
- name: driver
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- with and $hardware .Values.ncclTopologyFile }}
- name: nccl-topology
  hostPath: {path: {{ quote . }}, type: File}
{{- end }}
{{- end -}}
