# For the Prometheus Operator. Apply metrics-service.yaml too.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: hami-ascend-device-plugin
  namespace: kube-system
  labels:
    release: prometheus  # whatever your Prometheus selects on
    jobRelease: hami-webui-prometheus  # what HAMi-WebUI's own Prometheus selects on
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: hami-ascend-device-plugin
  endpoints:
  - port: monitorport
    interval: 15s
    honorLabels: true  # namespace, pod and container name the workload, not the plugin
    relabelings:
    - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    - {replacement: hami-ascend-device-plugin-metrics, targetLabel: job}  # what AscendPluginDown selects on
