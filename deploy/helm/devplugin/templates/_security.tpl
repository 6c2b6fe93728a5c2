{{/* The containers' security contexts: the chart's own, under what the values say. */}}

{{/* Takes the chart's own as YAML, and the values that hold `podSecurityContext` and `securityContext`. */}}
{{- define "devplugin.securityContext" -}}
{{- $context := first . | fromYaml -}}
{{- /* A container's setting outranks its pod's, so ours make way. */ -}}
{{- range $key, $_ := (last .).podSecurityContext }}{{ $_ := unset $context $key }}{{ end -}}
{{- $context = mergeOverwrite $context (deepCopy ((last .).securityContext | default dict)) -}}
{{- range $key, $value := $context -}}
  {{- if kindIs "invalid" $value }}{{ $_ := unset $context $key }}{{ end -}}
{{- end -}}
{{- /* The API server refuses the two together. */ -}}
{{- if $context.privileged }}{{ $_ := unset $context "allowPrivilegeEscalation" }}{{ end -}}
{{- toYaml $context -}}
{{- end -}}

{{- define "devplugin.nodeSecurityContext" -}}
{{ include "devplugin.securityContext" (list (include "devplugin.nodeSecurityDefaults" .) .Values) }}
{{- end -}}

{{- define "devplugin.controlSecurityContext" -}}
{{ include "devplugin.securityContext" (list (include "devplugin.controlSecurityDefaults" .) .Values.controlPods) }}
{{- end -}}

{{- define "devplugin.nodeSecurityDefaults" -}}
{{- $mig := and (not .Values.topology) (include "devplugin.needs" . | fromJson).mig -}}
{{- $openShift := .Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
{{- $readOnly := .Values.readOnlyRootFilesystem -}}
# The kubelet's sockets belong to root.
runAsUser: 0
runAsGroup: 0
readOnlyRootFilesystem: {{ kindIs "bool" $readOnly | ternary $readOnly (not $openShift) }}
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
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "devplugin.controlSecurityDefaults" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end -}}

{{/* For an admission policy: it applies to the plugin alone, and its first variable is that one's `node`. */}}
{{- define "devplugin.ownNode" -}}
matchConditions:
  - name: is-the-plugin
    expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "devplugin.name" . }}"
variables:
  # Empty for a token that is bound to no pod, which may then write nothing.
  - name: node
    expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([""])[0]
{{- end -}}
