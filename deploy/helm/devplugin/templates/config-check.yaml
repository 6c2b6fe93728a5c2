{{- /* Values that are reused from an earlier chart lack configCheck. */ -}}
{{- if and .Release.IsUpgrade (ne (toString (.Values.configCheck).enabled) "false") -}}
{{- $part := list . "config-check" -}}
{{- $name := include "devplugin.partName" $part -}}
{{- $volumes := dict -}}
{{- range .Values.extraVolumes -}}
  {{- if not .hostPath }}{{ $_ := set $volumes .name . }}{{ end -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
  annotations:
    # As a post-delete hook it replaces, and so removes, one that an interrupted upgrade left.
    helm.sh/hook: pre-upgrade,post-delete
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
data:
  {{- include "devplugin.configsData" . | trim | nindent 2 }}
  {{- if .Values.stages }}
  {{- include "devplugin.stagesData" . | trim | nindent 2 }}
  {{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 240  # Helm waits for 300
  ttlSecondsAfterFinished: 300  # a failed one stays this long, for a Helm that does not print its log
  template:
    metadata:
      labels:
        {{- include "devplugin.partLabels" $part | nindent 8 }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      {{- include "devplugin.controlPod" . | nindent 6 }}
      tolerations:
        - {operator: Exists, effect: NoSchedule}
        # These match no taint. They displace the default ones, with which a dead node would do.
        - {key: node.kubernetes.io/not-ready, value: never, effect: NoExecute}
        - {key: node.kubernetes.io/unreachable, value: never, effect: NoExecute}
        {{- with .Values.controlPods.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: check
          image: {{ include "devplugin.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [config, check, /etc/devplugin{{ if eq (toString .Values.api) "dra" }}, --api=dra{{ end }}]
          {{- with include "devplugin.extraEnv" . }}
          env:
            {{- nindent 12 . }}
          {{- end }}
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "devplugin.controlSecurityContext" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/devplugin, readOnly: true}
            {{- if .Values.stages }}
            {{- include "devplugin.stagesMount" . | nindent 12 }}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            {{- if hasKey $volumes .name }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
            items:
              {{- range $config, $_ := .Values.configs }}
              - {key: {{ $config }}.yaml, path: {{ $config }}.yaml}
              {{- end }}
        {{- with .Values.stages }}
        - name: devplugin-stages
          configMap:
            name: {{ $name }}
            items:
              {{- range $module, $_ := . }}
              - {key: {{ $module }}.py, path: {{ $module }}.py}
              {{- end }}
        {{- end }}
        {{- range $volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
