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

{{- define "devplugin.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* These take the chart's context and a part, such as "doctor". The plugin's selector matches no part. */}}
{{- define "devplugin.partName" -}}
{{ include "devplugin.name" (first .) | trunc (sub 62 (len (last .)) | int) | trimSuffix "-" }}-{{ last . }}
{{- end -}}

{{- define "devplugin.partLabels" -}}
app.kubernetes.io/name: devplugin-{{ last . }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end -}}

{{- define "devplugin.partMetadata" -}}
name: {{ include "devplugin.partName" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "devplugin.partLabels" . | nindent 2 }}
{{- end -}}
