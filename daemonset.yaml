# For clusters with HAMi or Volcano. With neither, use daemonset-standalone.yaml.
# Needs the ConfigMap hami-scheduler-device, nodes labelled ascend=on, and the image: see docs/install.md.
# If pods name the RuntimeClass ascend, also apply examples/runtimeclass.yaml.
# Names and selector are those of HAMi's Go plugin, so this file applies over its manifest.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hami-ascend
  namespace: kube-system
  labels: {app.kubernetes.io/component: hami-ascend-device-plugin}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hami-ascend
  labels: {app.kubernetes.io/component: hami-ascend-device-plugin}
rules:
# This plugin uses neither watch nor update. Go pods need them during a migration and after a rollback.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, update, patch]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hami-ascend
  labels: {app.kubernetes.io/component: hami-ascend-device-plugin}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: hami-ascend
subjects:
- kind: ServiceAccount
  name: hami-ascend
  namespace: kube-system
---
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
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hami-ascend-device-plugin
  namespace: kube-system
  labels:
    app.kubernetes.io/component: hami-ascend-device-plugin
spec:
  updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}  # before Kubernetes 1.22, delete this line
  selector:
    matchLabels:
      app.kubernetes.io/component: hami-ascend-device-plugin
      hami.io/webhook: ignore
  template:
    metadata:
      labels:
        app.kubernetes.io/component: hami-ascend-device-plugin
        hami.io/webhook: ignore
    spec:
      serviceAccountName: hami-ascend
      priorityClassName: system-node-critical
      nodeSelector:
        ascend: "on"
      tolerations:  # NPU nodes are often tainted to keep other work off them
      - {operator: Exists, effect: NoSchedule}
      containers:
      - name: device-plugin
        image: localhost/ascend-device-plugin:v0.4.0
        imagePullPolicy: IfNotPresent
        args:
        - --config_file=/etc/ascend-device-plugin/devices
        - --node_config_file=/etc/ascend-device-plugin/nodes
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        securityContext:
          privileged: true  # an unprivileged container sees only its own chips, and claims them
        resources:
          requests: {cpu: 100m, memory: 64Mi}  # with less CPU, pods can fail during an update on a busy node
          limits: {memory: 500Mi}  # the real driver's share is unknown
        ports:
        - {name: monitorport, containerPort: 9395}
        livenessProbe:
          httpGet: {path: /healthz, port: monitorport}
          periodSeconds: 30
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: monitorport}
          periodSeconds: 10
          timeoutSeconds: 5
        volumeMounts:
        - {name: device-plugin, mountPath: /var/lib/kubelet/device-plugins}
        - {name: pod-resource, mountPath: /var/lib/kubelet/pod-resources}
        - {name: hiai-driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
        # The plugin passes a driver file to containers only if it sees that the host has it.
        # Some boards have the driver's library only in /usr/lib64.
        - {name: host-etc, mountPath: /host/etc, readOnly: true}
        - {name: host-usr, mountPath: /host/usr, readOnly: true}
        # A pod's cgroup shows whether its containers may still run after the pod was deleted.
        - {name: host-cgroup, mountPath: /host/sys/fs/cgroup, readOnly: true}
        # A container's own /dev is fixed at its start. Here the plugin sees a driver or a chip that came later.
        - {name: host-dev, mountPath: /host/dev, readOnly: true}
        # These two serve soft slices.
        - {name: hami-vnpu-core, mountPath: /usr/local/hami-vnpu-core}
        - {name: hami-shared-region, mountPath: /usr/local/hami-shared-region}
        # Whole directories: edits to a ConfigMap never reach a subPath mount.
        - {name: ascend-config, mountPath: /etc/ascend-device-plugin/devices, readOnly: true}
        - {name: ascend-node-config, mountPath: /etc/ascend-device-plugin/nodes, readOnly: true}
      volumes:
      - name: device-plugin
        hostPath: {path: /var/lib/kubelet/device-plugins}  # the same whatever the kubelet's --root-dir
      - name: pod-resource
        hostPath: {path: /var/lib/kubelet/pod-resources}  # under the kubelet's --root-dir
      - name: hiai-driver
        hostPath: {path: /usr/local/Ascend/driver}
      - name: host-etc
        hostPath: {path: /etc}
      - name: host-usr
        hostPath: {path: /usr}
      - name: host-cgroup
        hostPath: {path: /sys/fs/cgroup}
      - name: host-dev
        hostPath: {path: /dev}
      - name: hami-vnpu-core
        hostPath: {path: /usr/local/hami-vnpu-core, type: DirectoryOrCreate}
      - name: hami-shared-region
        hostPath: {path: /usr/local/hami-shared-region, type: DirectoryOrCreate}
      - name: ascend-config
        configMap: {name: hami-scheduler-device, optional: true}  # without it, the plugin's log says what to do
      - name: ascend-node-config
        configMap: {name: hami-device-node-config, optional: true}
