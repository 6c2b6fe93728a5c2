{{- /* NVIDIA's MPS control daemon: one DaemonSet for each config with an MPS pool, on that config's nodes. */ -}}
{{- if and (eq "chart" (toString (.Values.mps).daemon)) (not .Values.shadow) -}}
{{- $image := required "mps.image is missing; upgrade with --reset-then-reuse-values" .Values.mps.image -}}
{{- $ours := "devplugin/config" -}}
{{- $theirs := "nvidia.com/device-plugin.config" -}}
{{- range $name, $mps := (include "devplugin.needs" . | fromJson).mps }}
{{- $part := list $ (printf "mps-%s" (sha256sum $name | trunc 8)) -}}

{{- /* The ways for a node to get this config, as the plugin chooses: by our label, by NVIDIA's, or by default. */ -}}
{{- $unlabelled := dict "key" $ours "operator" "DoesNotExist" -}}
{{- $byTheirs := dict "key" $theirs "operator" "In" "values" (list $name) -}}
{{- if eq $name "default" -}}
  {{- $others := without (keys $.Values.configs) $name | sortAlpha -}}
  {{- $byTheirs = and $others (dict "key" $theirs "operator" "NotIn" "values" $others) -}}
{{- end -}}
{{- $ways := list (list (dict "key" $ours "operator" "In" "values" (list $name))) (compact (list $unlabelled $byTheirs)) -}}

{{- /* A node must meet one of those, and one of the plugin's own terms. */ -}}
{{- $pod := include "devplugin.nodePod" $ | fromYaml -}}
{{- $terms := list -}}
{{- range $term := dig "affinity" "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" (list dict) $pod -}}
  {{- range $ways -}}
    {{- $terms = append $terms (set (deepCopy $term) "matchExpressions" (concat ($term.matchExpressions | default list) .)) -}}
  {{- end -}}
{{- end -}}
{{- $shared := dict "name" "nvidia.com/gpu" "replicas" (int $mps.pool.replicas) -}}
{{- $sharing := dict "renameByDefault" (hasSuffix ".shared" $mps.pool.resource) "resources" (list $shared) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "devplugin.partSelector" $part | nindent 6 }}
  # A daemon that stops takes its clients with it, so no upgrade may replace one.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/component" "mps" $ours $name) (include "devplugin.partLabels" $part | fromYaml) | toYaml | nindent 8 }}
      annotations:
        # Not in a ConfigMap, so that a pod's config stays the one that it runs with.
        devplugin/mps-config: {{ dict "version" "v1" "sharing" (dict "mps" $sharing) | toJson | quote }}
    spec:
      {{- pick $pod "runtimeClassName" "imagePullSecrets" "nodeSelector" "tolerations" | toYaml | nindent 6 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: {{ toJson $terms }}
      {{- with $.Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The MPS server and the driver know a client by its process ID on the host.
      hostPID: true
      initContainers:
        - name: mount-shm
          image: {{ include "devplugin.imageName" (list $image "") | quote }}
          imagePullPolicy: {{ $image.pullPolicy }}
          command: [mps-control-daemon, mount-shm]
          resources: {{ toJson $.Values.mps.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: root, mountPath: /mps, mountPropagation: Bidirectional}
      containers:
        - name: mps
          image: {{ include "devplugin.imageName" (list $image "") | quote }}
          imagePullPolicy: {{ $image.pullPolicy }}
          command: [mps-control-daemon, --config-file=/config/config.json]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          resources: {{ toJson $.Values.mps.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true}
          volumeMounts:
            - {name: root, mountPath: /mps}
            - {name: shm, mountPath: /dev/shm}
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: root
          hostPath: {path: {{ quote $mps.root }}, type: DirectoryOrCreate}
        - name: shm
          hostPath: {path: {{ print $mps.root "/shm" | quote }}, type: DirectoryOrCreate}
        - name: config
          downwardAPI:
            items:
              - path: config.json
                fieldRef: {fieldPath: "metadata.annotations['devplugin/mps-config']"}
{{- end }}
{{- end }}
