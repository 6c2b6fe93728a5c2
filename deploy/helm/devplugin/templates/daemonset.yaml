{{- if eq (toString .Values.enabled) "false" -}}
  {{- fail "enabled is false, but only a parent chart can leave this one out; give its dependency `condition: devplugin.enabled`" -}}
{{- end -}}
{{- $hardware := not .Values.topology -}}
{{- $image := include "devplugin.image" . -}}
{{- $needs := include "devplugin.needs" . | fromJson -}}
{{- $dra := include "devplugin.dra" . | fromJson -}}
{{- $cdiDirs := ternary .Values.cdi.dirs list $needs.readCdi -}}
{{- $mpsRoots := list -}}
{{- range $needs.mps }}{{ $mpsRoots = append $mpsRoots .root | uniq }}{{ end -}}
{{- $gpuSpecs := and .Values.gpuOperator.enabled (not .Values.shadow) -}}
{{- $publish := include "devplugin.publish" . | fromJson -}}
{{- $kubeletConfig := and (or $publish.report $publish.topology) (not .Values.publish.topologyManager.policy) -}}
{{- $nri := and (.Values.nri).enabled (not .Values.shadow) -}}
{{- $nriSocket := (.Values.nri).socket | default "/var/run/nri/nri.sock" -}}
{{- /* Even a built-in machine's NUMA nodes have the host's CPUs and memory. */ -}}
{{- $numaNodes := and (or $publish.topology $nri) (not $hardware) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "devplugin.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "devplugin.selector" . | nindent 6 }}
  updateStrategy:
    {{- if eq "OnDelete" (toString (.Values.updateStrategy).type) }}
    type: OnDelete
    {{- else }}
    {{- $rolling := (.Values.updateStrategy).rollingUpdate | default dict }}
    {{- $unavailable := $rolling.maxUnavailable | default 0 }}
    type: RollingUpdate
    # With a surge, the new pod registers before the old one stops, so a node is never without a plugin.
    rollingUpdate:
      maxSurge: {{ dig "maxSurge" (regexMatch "^0%?$" (toString $unavailable) | ternary 1 0) $rolling }}
      maxUnavailable: {{ $unavailable }}
    {{- end }}
  # No minReadySeconds: the controller keeps one timer for it, so a pod that turns Ready while
  # another's timer runs is never looked at again, and the rollout stalls.
  template:
    metadata:
      labels:
        {{- merge (include "devplugin.selector" . | fromYaml) (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "devplugin.nodePod" . | nindent 6 }}
      {{- if $nri }}
      # To see whether the runtime may raise a limit. If it may not, a container would crash-loop.
      hostPID: true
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
            {{- include "devplugin.nodeEnv" . | nindent 12 }}
            - {name: DEVPLUGIN_LISTEN, value: ":{{ .Values.port }}"}
            - {name: DEVPLUGIN_EXPOSE_POD_NAMES, value: {{ quote .Values.exposePodNames }}}
            - {name: DEVPLUGIN_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - {name: DEVPLUGIN_LOG_LEVEL, value: {{ .Values.logLevel }}}
            {{- if $dra.serves }}
            - {name: DEVPLUGIN_API, value: dra}
            {{- end }}
            {{- if .Values.shadow }}
            - {name: DEVPLUGIN_SHADOW, value: "true"}
            {{- end }}
            {{- if $nri }}
            - {name: DEVPLUGIN_NRI_SOCKET, value: {{ print "/host" $nriSocket | quote }}}
            {{- end }}
            {{- with $cdiDirs }}
            - {name: DEVPLUGIN_CDI_DIR, value: {{ join ":" . | quote }}}
            {{- end }}
            {{- if $hardware }}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- range $part := list "report" "labels" "topology" "condition" }}
            {{- if get $publish $part }}
            - {name: DEVPLUGIN_PUBLISH_{{ upper $part }}, value: "true"}
            {{- end }}
            {{- end }}
            {{- if $numaNodes }}
            - {name: DEVPLUGIN_SYSFS_ROOT, value: /host/sys}
            {{- end }}
            {{- range $key, $value := .Values.publish.topologyManager }}
            {{- if $value }}
            - {name: DEVPLUGIN_TOPOLOGY_MANAGER_{{ upper $key }}, value: {{ $value }}}
            {{- end }}
            {{- end }}
            {{- with include "devplugin.extraEnv" . }}
            {{- nindent 12 . }}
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
            {{- if .Values.hostNetwork }}
            # The old pod answers on this port too, so let the new one register, or crash, first.
            initialDelaySeconds: 6
            {{- end }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "devplugin.nodeSecurityContext" . | nindent 12 }}
          volumeMounts:
            # Folders, not sockets: a kubelet that restarts makes new ones.
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            {{- if $dra.driver }}
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry}
            {{- end }}
            {{- include "devplugin.nodeMounts" . | nindent 12 }}
            {{- range $i, $dir := $cdiDirs }}
            - {name: cdi-{{ $i }}, mountPath: {{ quote $dir }}, readOnly: {{ not (and $needs.writeCdi (eq $dir (last $cdiDirs))) }}}
            {{- end }}
            {{- if $nri }}
            - {name: nri, mountPath: {{ print "/host" (dir $nriSocket) | quote }}, readOnly: true}
            {{- end }}
            {{- if $needs.multus }}
            - {name: devinfo, mountPath: /var/run/k8s.cni.cncf.io/devinfo/dp}
            {{- end }}
            {{- range $i, $root := $mpsRoots }}
            # The MPS daemon's sockets, without the clients' shared memory beside them.
            - {name: mps-{{ $i }}, mountPath: {{ print $root "/nvidia.com" | quote }}, readOnly: true}
            {{- end }}
            {{- if $kubeletConfig }}
            # Not its folder, which holds every pod's Secrets.
            - {name: kubelet-config, mountPath: /var/lib/kubelet/config.yaml, readOnly: true}
            {{- end }}
            {{- if $numaNodes }}
            - {name: sys-devices, mountPath: /host/sys/devices, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "devplugin.nodeVolumes" . | nindent 8 }}
        {{- if $dra.driver }}
        - name: plugins-registry
          hostPath: {path: {{ printf "%s/plugins_registry" .Values.kubeletDir | clean | quote }}, type: Directory}
        {{- end }}
        {{- range $i, $dir := $cdiDirs }}
        - name: cdi-{{ $i }}
          hostPath: {path: {{ quote $dir }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $nri }}
        - name: nri
          hostPath: {path: {{ dir $nriSocket | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $needs.multus }}
        - name: devinfo
          hostPath: {path: {{ quote .Values.multus.devinfoDir }}, type: DirectoryOrCreate}
        {{- end }}
        {{- range $i, $root := $mpsRoots }}
        - name: mps-{{ $i }}
          hostPath: {path: {{ print $root "/nvidia.com" | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $gpuSpecs }}
        - name: host
          hostPath: {path: /, type: Directory}
        {{- end }}
        {{- if $kubeletConfig }}
        - name: kubelet-config
          hostPath: {path: {{ .Values.publish.kubeletConfig | default (printf "%s/config.yaml" .Values.kubeletDir) | clean | quote }}, type: File}
        {{- end }}
        {{- if $numaNodes }}
        - name: sys-devices
          hostPath: {path: /sys/devices, type: Directory}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
