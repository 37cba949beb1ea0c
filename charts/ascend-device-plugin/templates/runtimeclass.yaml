{{- if .Values.runtimeClass.create }}
{{- $api := semverCompare ">=1.20.0-0" .Capabilities.KubeVersion.Version | ternary "node.k8s.io/v1" "node.k8s.io/v1beta1" }}
{{- $current := lookup $api "RuntimeClass" "" .Values.runtimeClass.name }}
{{- if or (not $current) (include "plugin.owns" (dict "root" . "object" $current)) }}
apiVersion: {{ $api }}
kind: RuntimeClass
metadata:
  name: {{ .Values.runtimeClass.name }}
  labels: {{- include "plugin.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # workloads may name it
handler: {{ .Values.runtimeClass.handler }}
{{- end }}
{{- end }}
