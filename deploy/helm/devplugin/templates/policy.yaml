{{- $name := include "devplugin.name" . -}}
{{- $publish := include "devplugin.publish" . | fromJson -}}
{{- if or $publish.report $publish.labels $publish.topology $publish.condition -}}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version -}}
  {{- fail (printf "publish, extender and scheduler need Kubernetes 1.30, the first that can confine a plugin's writes to its own node; this is %s, so upgrade it or leave them off" .Capabilities.KubeVersion.Version) -}}
{{- end -}}
{{- $labels := list "devplugin/interconnect" "devplugin/gpudirect" "devplugin/nics" "devplugin/link-layer" "nvidia.com/gpu.clique" -}}
{{- $keys := dict "labels" (ternary $labels list $publish.labels) "annotations" (ternary (list "devplugin/report") list $publish.report) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "devplugin.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [nodes, nodes/status]
        operations: [CREATE, UPDATE, DELETE]
      - apiGroups: [topology.node.k8s.io]
        apiVersions: ["*"]
        resources: [noderesourcetopologies]
        operations: [CREATE, UPDATE, DELETE]
  {{- include "devplugin.ownNode" . | nindent 2 }}
    - name: isNode
      expression: request.resource.resource == "nodes"
    - name: isStatus
      expression: request.?subResource.orValue("") == "status"
    # Each of these is a pair: before the write, and after it.
    - name: status
      expression: "[dyn(oldObject.status), dyn(object.status)]"
    - name: conditions
      expression: variables.status.map(side, side.?conditions.orValue([]))
    {{- range $field, $_ := $keys }}
    - name: {{ $field }}
      expression: "[oldObject.metadata.?{{ $field }}.orValue({}), object.metadata.?{{ $field }}.orValue({})]"
    {{- end }}
  validations:
    - expression: variables.node != "" && request.name == variables.node
      message: devplugin may write only about its own node
      reason: Forbidden
    {{- range $field, $ours := $keys }}
    - expression: >-
        !variables.isNode || variables.{{ $field }}.all(side, side.all(key,
        (!variables.isStatus && key in {{ toJson $ours }})
        || variables.{{ $field }}[0][?key] == variables.{{ $field }}[1][?key]))
      message: devplugin may change only its own {{ $field }}
      reason: Forbidden
    {{- end }}
    - expression: >-
        !variables.isNode || (object.?spec == oldObject.?spec
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.metadata.?finalizers == oldObject.metadata.?finalizers)
      message: devplugin may not change a node's spec, owners or finalizers
      reason: Forbidden
    - expression: >-
        !variables.isStatus || variables.status.all(side, side.all(key,
        key == "conditions" || variables.status[0][?key] == variables.status[1][?key]))
      message: devplugin may change nothing of a node's status but its own condition
      reason: Forbidden
    - expression: >-
        !variables.isStatus || variables.conditions[0].filter(c, c.type != "DeviceUnhealthy")
        == variables.conditions[1].filter(c, c.type != "DeviceUnhealthy")
      message: devplugin may change only its own condition
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "devplugin.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
