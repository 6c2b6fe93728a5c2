{{- if .Values.doctor.enabled -}}
{{- $part := list . "doctor" -}}
# Not a container of the plugin's pod, which it would leave unready if it crashed or could not start.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "devplugin.partSelector" $part | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        {{- include "devplugin.partLabels" $part | nindent 8 }}
    spec:
      {{- include "devplugin.nodePod" . | nindent 6 }}
      containers:
        - name: doctor
          image: {{ include "devplugin.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # As a flag, --cuda outranks any variable in extraEnv.
          args: [doctor, --once-per-boot, --stay, --cuda=free, --wait={{ .Values.doctor.waitSeconds }}]
          env:
            {{- include "devplugin.nodeEnv" . | nindent 12 }}
            {{- if not .Values.topology }}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- end }}
            {{- with include "devplugin.extraEnv" . }}
            {{- nindent 12 . }}
            {{- end }}
          {{- with .Values.doctor.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "devplugin.nodeSecurityContext" . | nindent 12 }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry, readOnly: true}
            {{- include "devplugin.nodeMounts" . | nindent 12 }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: plugins-registry
          hostPath: {path: {{ printf "%s/plugins_registry" .Values.kubeletDir | quote }}, type: Directory}
        {{- include "devplugin.nodeVolumes" . | nindent 8 }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
