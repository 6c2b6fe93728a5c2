apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "devplugin.metadata" . | nindent 2 }}
data:
  {{- range $name, $config := .Values.configs }}
  {{ $name }}.yaml: |
    {{- toYaml $config | nindent 4 }}
  {{- end }}
