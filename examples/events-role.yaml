# Lets the plugin create events, where only the image of the Go plugin's manifest or chart was replaced.
# It changes no object of theirs. If the plugin runs in another namespace, change the last line.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hami-ascend-events
  labels: {app.kubernetes.io/component: hami-ascend-device-plugin}
rules:
- apiGroups: [""]
  resources: [events]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hami-ascend-events
  labels: {app.kubernetes.io/component: hami-ascend-device-plugin}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: hami-ascend-events
subjects:
- kind: ServiceAccount
  name: hami-ascend
  namespace: kube-system
