{{- $api := semverCompare ">=1.20.0-0" .Capabilities.KubeVersion.Version | ternary "node.k8s.io/v1" "node.k8s.io/v1beta1" }}
{{- $handlers := dict }}
{{- if .Values.runtimeClass.create }}
{{- $current := lookup $api "RuntimeClass" "" .Values.runtimeClass.name }}
{{- if or (not $current) (include "plugin.owns" (dict "root" . "object" $current)) }}
{{- $_ := set $handlers .Values.runtimeClass.name .Values.runtimeClass.handler }}
{{- end }}
{{- end }}

{{- /*
Helm deletes what a chart stops rendering, unless the object has the policy below. One that the Go chart made lacks it.
So that one is rendered once more, even if the values no longer ask for it.
*/}}
{{- if .Release.IsUpgrade }}
{{- range (lookup $api "RuntimeClass" "" "").items }}
{{- if include "plugin.owns" (dict "root" $ "object" .) }}
{{- if ne (get .metadata.annotations "helm.sh/resource-policy") "keep" }}
{{- $_ := merge $handlers (dict .metadata.name .handler) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- range $name, $handler := $handlers }}
---
apiVersion: {{ $api }}
kind: RuntimeClass
metadata:
  name: {{ $name }}
  labels: {{- include "plugin.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # workloads may name it
handler: {{ $handler }}
{{- end }}
