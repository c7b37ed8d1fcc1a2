{{/*
The start of a policy, and its binding. Takes the root context, a name and the resource rules. What
follows it is more validations, which can use `variables.node`: the node that the caller runs on.
*/}}
{{- define "unmoor.policy" -}}
{{- $root := index . 0 -}}
{{- $name := printf "unmoor-%s" (index . 1) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "unmoor.clusterMetadata" (list $root $name) }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "unmoor.clusterMetadata" (list $root $name) }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      {{- range slice . 2 }}
      - {{ . }}
      {{- end }}
  # This runs for every user, so it must not be able to fail.
  matchConditions:
    - name: caller-is-unmoor
      expression: >-
        request.userInfo.?username.orValue('') == 'system:serviceaccount:{{ $root.Release.Namespace }}:unmoor'
        || 'unmoor:nodes' in request.userInfo.?groups.orValue([])
  variables:
    - name: node
      expression: >-
        request.userInfo.username.startsWith('unmoor:node:')
        ? request.userInfo.username.substring(size('unmoor:node:'))
        : request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
  validations:
    - expression: variables.node != ''
      message: this credential is bound to no node
{{- end }}

{{/*
An expression: the field at a path is the same before and after, but for some of its keys. Keys are
compared, not listed, so a field that a later Kubernetes adds is covered too.
*/}}
{{- define "unmoor.sameExcept" -}}
{{- $path := first . | replace "." ".?" -}}
[[dyn(object).?{{ $path }}.orValue({}), dyn(oldObject).?{{ $path }}.orValue({})]].all(both,
  both.all(one, one.all(key, key in {{ rest . | toJson }}
    || (key in both[0] && key in both[1] && both[0][key] == both[1][key]))))
{{- end }}

{{/*
An expression: each item of a list in one object is in the other too, unless it meets a condition.
*/}}
{{- define "unmoor.allKept" -}}
{{- $path := index . 2 | replace "." ".?" -}}
dyn({{ index . 0 }}).?{{ $path }}.orValue([]).all(item,
  item in dyn({{ index . 1 }}).?{{ $path }}.orValue([])
  {{- range slice . 3 }}
  || ({{ . }})
  {{- end }})
{{- end }}

{{/* Take a list's path, and a condition on `item` for each kind that may be added, or removed. */}}
{{- define "unmoor.addsOnly" -}}
{{ include "unmoor.allKept" (concat (list "object" "oldObject") .) }}
{{- end }}
{{- define "unmoor.removesOnly" -}}
{{ include "unmoor.allKept" (concat (list "oldObject" "object") .) }}
{{- end }}
