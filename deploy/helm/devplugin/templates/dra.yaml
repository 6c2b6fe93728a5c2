{{- $name := include "devplugin.name" . -}}
{{- $dra := include "devplugin.dra" . | fromJson -}}
{{- $classes := dict -}}
{{- range $resource := $dra.resources }}
{{- $class := print $name "-" (regexReplaceAll "[^a-z0-9]+" (lower $resource) "-") }}
{{- with get $classes $class }}
  {{- fail (printf "%s and %s would both have the DeviceClass %s; rename one" . $resource $class) }}
{{- end }}
{{- $_ := set $classes $class $resource }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $class }}
  labels:
    {{- include "devplugin.labels" $ | nindent 4 }}
spec:
  # A cluster without the gate DRAExtendedResource drops this.
  extendedResourceName: {{ quote $resource }}
  selectors:
    - cel:
        expression: {{ printf `device.driver == "devplugin" && device.attributes["devplugin"].resource == %q` $resource | quote }}
---
{{- end }}
{{- if $dra.driver }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "devplugin.partName" (list . "dra") }}
  labels:
    {{- include "devplugin.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]  # a request for another version is converted
        resources: [resourceslices, resourceclaims/status]
        operations: [CREATE, UPDATE, DELETE]
  {{- include "devplugin.ownNode" . | nindent 2 }}
    - name: isSlice
      expression: request.resource.resource == "resourceslices"
    # The object before the write and after it, where there is one.
    - name: sides
      expression: "[dyn(oldObject), dyn(object)].filter(side, side != null)"
    - name: othersDevices
      expression: variables.sides.map(side, side.?status.?devices.orValue([]).filter(d, d.driver != "devplugin"))
  validations:
    - expression: >-
        !variables.isSlice || (variables.node != "" && variables.sides.all(side,
        side.spec.driver == "devplugin" && side.spec.?nodeName.orValue("") == variables.node
        && side.spec.pool.name.startsWith(variables.node + "/")))
      message: devplugin may write only its own node's ResourceSlices
      reason: Forbidden
    - expression: >-
        variables.isSlice || (variables.node != "" && variables.sides[0].?status.?allocation.?devices.?results.orValue([]).exists(
        result, result.driver == "devplugin" && result.pool.startsWith(variables.node + "/")))
      message: devplugin may write only about claims on its own node
      reason: Forbidden
    - expression: >-
        variables.isSlice || (variables.othersDevices[0] == variables.othersDevices[1]
        && variables.sides.all(side, side.?status.orValue({}).all(key,
        key == "devices" || variables.sides[0].status[?key] == variables.sides[1].status[?key])))
      message: devplugin may change nothing of a claim's status but its own devices
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "devplugin.partName" (list . "dra") }}
  labels:
    {{- include "devplugin.labels" . | nindent 4 }}
spec:
  policyName: {{ include "devplugin.partName" (list . "dra") }}
  validationActions: [Deny]
{{- end }}
