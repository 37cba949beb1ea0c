{{- $name := include "plugin.daemonSetName" . }}
{{- $monitor := .Values.serviceMonitor | default dict }}
{{- if $monitor.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name | trunc 55 | trimSuffix "-" }}-metrics
  namespace: {{ .Release.Namespace }}
  labels: {{- include "plugin.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "plugin.identity" . | nindent 4 }}
  ports:
  - {name: monitorport, port: 9395, targetPort: monitorport}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "plugin.labelsWith" (dict "root" . "labels" $monitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "plugin.identity" . | nindent 6 }}
  endpoints:
  - port: monitorport
    interval: {{ $monitor.interval | default "15s" }}
    honorLabels: true
    relabelings:
    - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    - {replacement: hami-ascend-device-plugin-metrics, targetLabel: job}
{{- end }}

{{- $rule := .Values.prometheusRule | default dict }}
{{- if $rule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "plugin.labelsWith" (dict "root" . "labels" $rule.labels) | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}

{{- $dashboard := .Values.dashboard | default dict }}
{{- if $dashboard.enabled }}
{{- $labels := merge (dict) ($dashboard.labels | default dict) (dict "grafana_dashboard" "1") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- include "plugin.labelsWith" (dict "root" . "labels" $labels) | nindent 4 }}
data:
  ascend-device-plugin.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
