{{/* Not .Chart.Name, which a parent chart's alias changes: a release's selectors must stay as they are. */}}
{{- define "devplugin.app" -}}
{{ .Values.nameOverride | default "devplugin" }}
{{- end -}}

{{- define "devplugin.name" -}}
{{- $app := include "devplugin.app" . -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $app) (contains $app .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "devplugin.selector" -}}
app.kubernetes.io/name: {{ include "devplugin.app" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* No version among them: a new label on the pods would restart them. */}}
{{- define "devplugin.labels" -}}
{{ merge (include "devplugin.selector" . | fromYaml) (.Values.commonLabels | default dict) | toYaml }}
{{- end -}}

{{- define "devplugin.metadata" -}}
name: {{ include "devplugin.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "devplugin.labels" . | nindent 2 }}
{{- end -}}

{{/* These take the chart's context and a part, such as "doctor". The plugin's selector matches no part. */}}
{{- define "devplugin.partName" -}}
{{ include "devplugin.name" (first .) | trunc (sub 62 (len (last .)) | int) | trimSuffix "-" }}-{{ last . }}
{{- end -}}

{{- define "devplugin.partSelector" -}}
app.kubernetes.io/name: {{ include "devplugin.app" (first .) }}-{{ last . }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end -}}

{{- define "devplugin.partLabels" -}}
{{ merge (include "devplugin.partSelector" . | fromYaml) ((first .).Values.commonLabels | default dict) | toYaml }}
{{- end -}}

{{- define "devplugin.partMetadata" -}}
name: {{ include "devplugin.partName" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "devplugin.partLabels" . | nindent 2 }}
{{- end -}}

{{/* Takes an image's values, and its default tag. */}}
{{- define "devplugin.imageName" -}}
{{- $image := first . -}}
{{ $image.repository }}{{ with $image.digest }}@{{ . }}{{ else }}:{{ $image.tag | default (last .) }}{{ end }}
{{- end -}}

{{- define "devplugin.image" -}}
{{ include "devplugin.imageName" (list .Values.image .Chart.AppVersion) }}
{{- end -}}
