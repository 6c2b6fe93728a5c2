{{/*
What the configs need from the pod, as JSON. It fails on a config that cannot work under these values.
Configs are lowered, and their values read as text, because the plugin accepts `CDI-CRI` and `"yes"`.
*/}}
{{- define "devplugin.needs" -}}
{{- $dra := include "devplugin.dra" . | fromJson -}}
{{- $cdi := or .Values.cdi.always $dra.driver -}}
{{- $needs := dict "readCdi" $cdi "writeCdi" $cdi "multus" .Values.multus.always "mig" .Values.migMonitor "mps" dict -}}
{{- range $name, $written := .Values.configs -}}
  {{- $config := toJson $written | lower | fromJson -}}
  {{- $gpus := not (regexMatch "^(false|no|off)$" (toString ($config.gpus).enabled)) -}}
  {{- if contains "cdi-" (toString (($config.gpus).handover).via) -}}
    {{- $_ := set $needs "readCdi" true -}}
  {{- else if and $gpus $.Values.gpuOperator.enabled (not $.Values.shadow) (not $dra.serves) -}}
    {{- fail (printf "under the GPU Operator, configs.%s would give pods no GPU; set its gpus.handover.via to cdi-cri" $name) -}}
  {{- end -}}
  {{- if contains "cdi-" (toString ($config.nics).via) -}}
    {{- $_ := set (set $needs "readCdi" true) "writeCdi" true -}}
  {{- end -}}
  {{- if regexMatch `"multus":"?(true|yes|on)` (toJson ($config.nics).pools) -}}
    {{- $_ := set $needs "multus" true -}}
  {{- end -}}
  {{- if and $gpus (not $.Values.topology) (regexMatch "single|mixed" (toString ($config.gpus).mig)) -}}
    {{- if not (or $.Values.migMonitor $.Values.privileged) -}}
      {{- fail (printf "configs.%s offers MIG instances, which the pod may not list; set migMonitor=true, which adds SYS_ADMIN, or with container toolkit 1.18.0 to 1.20.0 privileged=true" $name) -}}
    {{- end -}}
    {{- $_ := set $needs "mig" true -}}
  {{- end -}}
  {{- $pools := ($config.gpus).pools -}}
  {{- if and $gpus (contains `"mode":"mps"` (toJson $pools)) -}}
    {{- if not (or ($.Values.mps).daemon $.Values.shadow) -}}
      {{- fail (printf "configs.%s needs NVIDIA's MPS control daemon; set mps.daemon=chart to run it, or mps.daemon=external if it runs already" $name) -}}
    {{- end -}}
    {{- /* A single item may stand without its list. */ -}}
    {{- $pools = kindIs "slice" $pools | ternary $pools (list $pools) -}}
    {{- $pool := first $pools -}}
    {{- /* The daemon would take over every GPU of nodes on which the plugin refuses this config. */ -}}
    {{- $selects := or (rest $pools) $pool.include $pool.exclude $config.gpus.include $config.gpus.exclude -}}
    {{- $named := has $pool.resource (list "nvidia.com/gpu" "nvidia.com/gpu.shared") -}}
    {{- if or $selects (not $named) (regexMatch "single|mixed" (toString $config.gpus.mig)) (not (has (int $pool.replicas) (untilStep 2 49 1))) -}}
      {{- fail (printf "configs.%s: an MPS pool must be the only pool, be named nvidia.com/gpu or nvidia.com/gpu.shared, and have 2 to 48 replicas, with no `include`, `exclude` or `mig`" $name) -}}
    {{- end -}}
    {{- /* Not from the lowered config, since a path has its letter case. */ -}}
    {{- $root := regexFind `(?i)"mps[-_]?root":"[^"]*"` (toJson $written) | printf "{%s}" | fromJson | values | first -}}
    {{- $_ := set $needs.mps $name (dict "pool" $pool "root" ($root | default "/run/nvidia/mps" | clean)) -}}
  {{- end -}}
{{- end -}}
{{- toJson $needs -}}
{{- end -}}

{{/* What the plugin publishes, as JSON. A shadow writes nothing, so it gets no right to. */}}
{{- define "devplugin.publish" -}}
{{- $parts := pick .Values.publish "report" "labels" "topology" "condition" -}}
{{- $_ := set $parts "report" (or $parts.report .Values.extender.enabled .Values.scheduler.enabled) -}}
{{- toJson (ternary dict $parts .Values.shadow) -}}
{{- end -}}
