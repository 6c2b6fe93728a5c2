{{- /* An extender remembers its scheduler's last pod, so each scheduler has one, of one replica. */ -}}
{{- $extenders := dict -}}
{{- if .Values.extender.enabled -}}
  {{- $_ := set $extenders "extender" .Values.extender -}}
{{- end -}}
{{- if .Values.scheduler.enabled -}}
  {{- $scheduler := dict "podSelector" (dict "matchLabels" (include "devplugin.partSelector" (list . "scheduler") | fromYaml)) -}}
  {{- $callers := prepend (.Values.scheduler.allowFrom | default list) $scheduler -}}
  {{- $_ := set $extenders "scheduler-extender" (dict "port" .Values.scheduler.extenderPort "allowFrom" $callers) -}}
{{- end -}}
{{- range $key, $extender := $extenders }}
{{- $part := list $ $key }}
{{- $name := include "devplugin.partName" $part }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "devplugin.partLabels" $part | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "devplugin.partLabels" $part | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "devplugin.partSelector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "devplugin.partLabels" $part | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "devplugin.servingPod" $ | nindent 6 }}
      containers:
        - name: extender
          image: {{ include "devplugin.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [scheduler]
          env:
            - {name: DEVPLUGIN_LISTEN, value: ":{{ $extender.port }}"}
            - {name: DEVPLUGIN_LOG_FORMAT, value: {{ $.Values.logFormat }}}
            - {name: DEVPLUGIN_LOG_LEVEL, value: {{ $.Values.logLevel }}}
          startupProbe:
            httpGet: {path: /healthz, port: {{ $extender.port }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $extender.port }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $extender.port }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with $.Values.extender.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "devplugin.controlSecurityContext" $ | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
spec:
  {{- with $extender.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector:
    {{- include "devplugin.partSelector" $part | nindent 4 }}
  ports:
    - {name: http, port: {{ $extender.port }}}
{{- if and $extender.allowFrom (not $.Values.controlPods.hostNetwork) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "devplugin.partMetadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "devplugin.partSelector" $part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ $extender.port }}
      from:
        {{- toYaml $extender.allowFrom | nindent 8 }}
{{- end }}
{{- end }}
