# One Service for the pods of daemonset.yaml, and one for those of daemonset-standalone.yaml.
apiVersion: v1
kind: Service
metadata:
  name: hami-ascend-device-plugin-metrics
  namespace: kube-system
  labels:
    app.kubernetes.io/component: hami-ascend-device-plugin
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a plugin that is not ready has the most to tell
  selector:
    app.kubernetes.io/component: hami-ascend-device-plugin
  ports:
  - {name: monitorport, port: 9395, targetPort: monitorport}
---
apiVersion: v1
kind: Service
metadata:
  name: ascend-device-plugin-standalone-metrics
  namespace: kube-system
  labels:
    app.kubernetes.io/component: hami-ascend-device-plugin  # what the ServiceMonitor selects on
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: ascend-device-plugin-standalone
  ports:
  - {name: monitorport, port: 9395, targetPort: monitorport}
