{{- /* Gives the second scheduler every pod that asks for one of `scheduler.forResources`. */ -}}
{{- if and .Values.scheduler.enabled .Values.scheduler.forResources -}}
{{- $part := list . "scheduler" -}}
{{- $name := include "devplugin.partName" $part -}}
{{- $api := "" -}}
{{- range $version := list "v1alpha1" "v1beta1" "v1" -}}
  {{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" $version) -}}
    {{- $api = printf "admissionregistration.k8s.io/%s" $version -}}
  {{- end -}}
{{- end -}}
{{- if not $api -}}
  {{- fail "scheduler.forResources needs MutatingAdmissionPolicy, which this cluster does not serve; it is on from Kubernetes 1.36, and can be turned on from 1.32 (docs/scheduling.md)" -}}
{{- end -}}
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "devplugin.partLabels" $part | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  matchConditions:
    - name: has-no-other-scheduler-or-node
      expression: >-
        object.spec.?schedulerName.orValue("default-scheduler") == "default-scheduler"
        && object.spec.?nodeName.orValue("") == ""
    - name: asks-for-devices
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
        container.?resources.?limits.orValue({}).exists(name,
        {{ toJson .Values.scheduler.forResources }}.exists(prefix, name.startsWith(prefix))))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [JSONPatch{op: "add", path: "/spec/schedulerName", value: {{ quote .Values.scheduler.schedulerName }}}]
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "devplugin.partLabels" $part | nindent 4 }}
spec:
  policyName: {{ $name }}
{{- end }}
