{{- define "devplugin.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
# There is one replica, and Helm would not remove the Lease of an election.
leaderElection:
  leaderElect: false
enableProfiling: false
# The extender would otherwise see a sample of a large cluster's nodes, and might refuse them all.
percentageOfNodesToScore: 100
profiles:
  - schedulerName: {{ quote .Values.scheduler.schedulerName }}
# No managedResources: a config may name any resource, and only pods that ask for this scheduler come.
extenders:
  - urlPrefix: http://{{ include "devplugin.partName" (list . "scheduler-extender") }}.{{ .Release.Namespace }}.svc:{{ .Values.scheduler.extenderPort }}
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    weight: 20
    nodeCacheCapable: true
    ignorable: true
{{- end -}}

{{- if .Values.scheduler.enabled -}}
{{- if eq .Values.scheduler.schedulerName "default-scheduler" -}}
  {{- fail "scheduler.schedulerName is that of the cluster's own scheduler, and both would bind each pod; choose another" -}}
{{- end -}}
{{- $part := list . "scheduler" -}}
{{- $name := include "devplugin.partName" $part -}}
{{- $scheduler := .Values.scheduler -}}
{{- /* Without a provider's suffix, as in v1.33.4-eks-1. */ -}}
{{- $tag := regexFind "^v[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
{{- /* What a scheduler must watch changes with each release, and these roles follow it. */}}
{{- range $role := list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-as-{{ $role }}
  labels:
    {{- include "devplugin.partLabels" $part | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:{{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
data:
  config.yaml: |
    {{- include "devplugin.schedulerConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
spec:
  replicas: 1
  # With no election, a second pod would bind pods too.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "devplugin.partSelector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "devplugin.partLabels" $part | nindent 8 }}
      annotations:
        checksum/config: {{ include "devplugin.schedulerConfig" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "devplugin.servingPod" . | nindent 6 }}
      containers:
        - name: kube-scheduler
          image: {{ include "devplugin.imageName" (list $scheduler.image $tag) | quote }}
          imagePullPolicy: {{ $scheduler.image.pullPolicy }}
          command: [kube-scheduler]
          args:
            - --config=/etc/scheduler/config.yaml
            - --secure-port={{ $scheduler.port }}
            # The lookup is for client certificates, and needs a role in kube-system.
            - --authentication-skip-lookup
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $scheduler.port }}, scheme: HTTPS}
            initialDelaySeconds: 15
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: {{ $scheduler.port }}, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with $scheduler.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "devplugin.controlSecurityContext" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/scheduler, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
{{- end }}
