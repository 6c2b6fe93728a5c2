{{- define "devplugin.name" -}}
{{- $name := ternary .Release.Name (printf "%s-devplugin" .Release.Name) (contains "devplugin" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* No version among them: a new label on the pods would restart them. */}}
{{- define "devplugin.labels" -}}
app.kubernetes.io/name: devplugin
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "devplugin.metadata" -}}
name: {{ include "devplugin.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "devplugin.labels" . | nindent 2 }}
{{- end -}}
