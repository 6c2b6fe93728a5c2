{{/*
As JSON: whether the plugin `serves` through DRA; whether it may run a `driver`, if only to see earlier
claims out; and the `resources` that need a DeviceClass. A shadow has none of these.
*/}}
{{- define "devplugin.dra" -}}
{{- $serves := and (eq (toString .Values.api) "dra") (not .Values.shadow) -}}
{{- $finish := dig "finishClaims" "auto" (.Values.dra | default dict) | toString -}}
{{- if and (eq $finish "auto") (not $serves) .Release.IsUpgrade -}}
  {{- $role := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" (include "devplugin.name" .) -}}
  {{- $finish = toJson $role.rules | contains "resourceslices" | toString -}}
{{- end -}}
{{- $driver := or $serves (and (eq $finish "true") (not .Values.shadow)) -}}
{{- if and $driver (semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version) -}}
  {{- fail (printf "DRA needs Kubernetes 1.34; this is %s, so upgrade it or keep api=device-plugin" .Capabilities.KubeVersion.Version) -}}
{{- end -}}
{{- if and $serves (or .Values.extender.enabled .Values.scheduler.enabled) -}}
  {{- fail "the extender does not see claims; with api=dra, switch off extender.enabled and scheduler.enabled" -}}
{{- end -}}
{{- $resources := list -}}
{{- range $written := ternary .Values.configs dict $serves -}}
  {{- /* Keys are lowered, as the plugin accepts any case. A resource's name keeps its own. */ -}}
  {{- $text := toJson $written -}}
  {{- range regexFindAll `"[A-Za-z]+":` $text -1 }}{{ $text = replace . (lower .) $text }}{{ end -}}
  {{- $config := fromJson $text -}}
  {{- range $kind, $usual := dict "gpus" "nvidia.com/gpu" "nics" "rdma/hca" -}}
    {{- $section := get $config $kind | default dict -}}
    {{- if not (regexMatch "(?i)^(false|no|off)$" (toString $section.enabled)) -}}
      {{- /* The GPUs' section is itself a pool if it has none. A single item may stand without its list. */ -}}
      {{- $pools := $section.pools | default (ternary list $section (and (eq $kind "nics") (kindIs "slice" $section.pools))) -}}
      {{- range kindIs "slice" $pools | ternary $pools (list $pools) -}}
        {{- $resources = append $resources ((.).resource | default $usual) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson (dict "serves" $serves "driver" $driver "resources" ($resources | uniq | sortAlpha)) -}}
{{- end -}}
