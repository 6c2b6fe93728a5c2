{{- $name := include "devplugin.name" . -}}
{{- $hardware := not .Values.topology -}}
{{- $driverRoot := and $hardware .Values.driverRoot -}}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
{{- $needs := include "devplugin.needs" . | fromJson -}}
{{- $cdiDirs := ternary .Values.cdi.dirs list $needs.readCdi -}}
{{- $mig := and $hardware $needs.mig -}}
{{- $gpuSpecs := and .Values.gpuOperator.enabled (not .Values.shadow) -}}
{{- /* Not all of /sys: a read-only mount leaves the mounts below it, such as cgroups, writable. */ -}}
{{- $sysfs := list "bus" "class" "devices" "module" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "devplugin.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "devplugin.labels" . | nindent 6 }}
  # The new pod registers before the old one stops, so a node is never without a plugin.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 5
  template:
    metadata:
      labels:
        {{- include "devplugin.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # A Service named devplugin would otherwise set DEVPLUGIN_* variables.
      enableServiceLinks: false
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with and $hardware .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- merge (dict) (.Values.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 8 }}
      {{- if .Values.affinity }}
      affinity:
        {{- toYaml .Values.affinity | nindent 8 }}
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
              {{- end }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if $gpuSpecs }}
      initContainers:
        - name: gpu-specs
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # In the host's root, so that the specs name the host's paths.
          command: [chroot, /host, /bin/sh, -c]
          args:
            - |
              {{- .Files.Get "files/gpu-specs.sh" | trim | nindent 14 }}
            - gpu-specs
            - {{ quote .Values.gpuOperator.toolkitDir }}
            - {{ last .Values.cdi.dirs | quote }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsUser: 0
            privileged: true
          volumeMounts:
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
      {{- end }}
      containers:
        - name: devplugin
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ prepend (.Values.extraArgs | default list) "serve" | toJson }}
          # Variables, not flags, so that `kubectl exec … devplugin status` and `topo` see them too.
          env:
            - name: DEVPLUGIN_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: DEVPLUGIN_CONFIG, value: /etc/devplugin}
            - {name: DEVPLUGIN_CONFIG_MAP, value: "{{ .Release.Namespace }}/{{ $name }}"}
            - {name: DEVPLUGIN_LISTEN, value: ":{{ .Values.port }}"}
            - {name: DEVPLUGIN_EXPOSE_POD_NAMES, value: {{ quote .Values.exposePodNames }}}
            - {name: DEVPLUGIN_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - {name: DEVPLUGIN_LOG_LEVEL, value: {{ .Values.logLevel }}}
            {{- if .Values.shadow }}
            - {name: DEVPLUGIN_SHADOW, value: "true"}
            {{- end }}
            {{- with $cdiDirs }}
            - {name: DEVPLUGIN_CDI_DIR, value: {{ join ":" . | quote }}}
            {{- end }}
            {{- if $hardware }}
            - {name: DEVPLUGIN_SYSFS_ROOT, value: /host/sys}
            # Not /dev, where the plugin would try to open the NICs, which this pod may not do.
            - {name: DEVPLUGIN_DEV_ROOT, value: /host/dev}
            {{- if $driverRoot }}
            - {name: DEVPLUGIN_DRIVER_ROOT, value: /host/driver}
            {{- end }}
            # NVIDIA's runtime then adds NVML and the GPUs' nodes, and lets the pod open them.
            - {name: NVIDIA_VISIBLE_DEVICES, value: {{ if and $driverRoot .Values.privileged }}void{{ else }}all{{ end }}}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if $mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- else }}
            - {name: DEVPLUGIN_TOPOLOGY, value: {{ quote .Values.topology }}}
            {{- end }}
            {{- with and $hardware .Values.ncclTopologyFile }}
            - {name: DEVPLUGIN_NCCL_TOPOLOGY, value: /host/nccl-topology.xml}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- /* On the host's network a declared port is a host port, and the old pod's claim to it would keep the new pod Pending. */}}
          {{- if not .Values.hostNetwork }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: {{ .Values.port }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: {{ .Values.port }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: {{ .Values.port }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            # The kubelet's sockets belong to root.
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: {{ $mig }}
            capabilities:
              drop: [ALL]
              {{- if $mig }}
              # Without it, NVIDIA's runtime refuses a container that asks to monitor MIG.
              add: [SYS_ADMIN]
              {{- end }}
            seccompProfile:
              type: RuntimeDefault
            {{- end }}
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions:
              {{- toYaml . | nindent 14 }}
            {{- end }}
          volumeMounts:
            # Folders, not sockets: a kubelet that restarts makes new ones.
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/devplugin}
            - {name: config, mountPath: /etc/devplugin, readOnly: true}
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
            {{- range $i, $dir := $cdiDirs }}
            - {name: cdi-{{ $i }}, mountPath: {{ quote $dir }}, readOnly: {{ not (and $needs.writeCdi (eq $dir (last $cdiDirs))) }}}
            {{- end }}
            {{- if $needs.multus }}
            - {name: devinfo, mountPath: /var/run/k8s.cni.cncf.io/devinfo/dp}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: device-plugins
          hostPath: {path: {{ quote .Values.devicePluginDir }}, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" .Values.kubeletDir | clean | quote }}, type: Directory}
        - name: state
          hostPath: {path: {{ quote .Values.stateDir }}, type: DirectoryOrCreate}
        - name: config
          configMap: {name: {{ $name }}}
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
        {{- range $i, $dir := $cdiDirs }}
        - name: cdi-{{ $i }}
          hostPath: {path: {{ quote $dir }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $needs.multus }}
        - name: devinfo
          hostPath: {path: {{ quote .Values.multus.devinfoDir }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $gpuSpecs }}
        - name: host
          hostPath: {path: /, type: Directory}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
