{{/* What the pods of the extenders, the second scheduler and the config check share. */}}
{{- define "devplugin.controlPod" -}}
# A Service named devplugin would otherwise set DEVPLUGIN_* variables.
enableServiceLinks: false
{{- with .Values.controlPods.podSecurityContext }}
securityContext:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
nodeSelector:
  {{- merge (dict) (.Values.controlPods.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 2 }}
{{- with .Values.controlPods.affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* That, and what only those that serve need. */}}
{{- define "devplugin.servingPod" -}}
{{ include "devplugin.controlPod" . }}
{{- with .Values.controlPods }}
{{- if .hostNetwork }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
{{- with .priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}
