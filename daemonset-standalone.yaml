# Whole chips for the default scheduler. With HAMi or Volcano, use daemonset.yaml.
# Needs only the Ascend driver and the image: see docs/install.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ascend-device-plugin-standalone
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ascend-device-plugin-standalone
rules:
# For the pods' names and mounts, node labels, cordons and events. Pods are served without these permissions too.
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ascend-device-plugin-standalone
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ascend-device-plugin-standalone
subjects:
- kind: ServiceAccount
  name: ascend-device-plugin-standalone
  namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ascend-device-plugin-standalone
  namespace: kube-system
  labels:
    app.kubernetes.io/component: ascend-device-plugin-standalone
spec:
  updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}  # before Kubernetes 1.22, delete this line
  selector:
    matchLabels:
      app.kubernetes.io/component: ascend-device-plugin-standalone
      hami.io/webhook: ignore
  template:
    metadata:
      labels:
        app.kubernetes.io/component: ascend-device-plugin-standalone
        hami.io/webhook: ignore
    spec:
      serviceAccountName: ascend-device-plugin-standalone
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        # No label is needed: on a node without the driver the plugin idles. To keep it off a node:
        #   kubectl label node NODE ascend-device-plugin/standalone=off
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: ascend-device-plugin/standalone, operator: NotIn, values: ["off"]}
        # Beside the plugin of daemonset.yaml, or the Go plugin, each chip would be offered twice.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels: {app.kubernetes.io/component: hami-ascend-device-plugin}
      tolerations:  # NPU nodes are often tainted to keep other work off them
      - {operator: Exists, effect: NoSchedule}
      containers:
      - name: device-plugin
        image: localhost/ascend-device-plugin:v0.4.0
        imagePullPolicy: IfNotPresent
        args:
        - --standalone
        - --pass_device_specs  # so that Ascend Docker Runtime is not needed
        - --node_config_file=/etc/ascend-device-plugin/nodes
        # - --resource_name=huawei.com/ascend-1980  # for pods that ask for another name; drain the nodes first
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
        - {name: queue-schedule, mountPath: /host/var/queue_schedule, readOnly: true}
        # A pod's cgroup shows whether its containers may still run after the pod was deleted.
        - {name: host-cgroup, mountPath: /host/sys/fs/cgroup, readOnly: true}
        # A container's own /dev is fixed at its start. Here the plugin sees a driver or a chip that came later.
        - {name: host-dev, mountPath: /host/dev, readOnly: true}
        # The whole directory: edits to a ConfigMap never reach a subPath mount.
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
      - name: queue-schedule
        hostPath: {path: /var/queue_schedule, type: DirectoryOrCreate}
      - name: host-cgroup
        hostPath: {path: /sys/fs/cgroup}
      - name: host-dev
        hostPath: {path: /dev}
      - name: ascend-node-config
        configMap: {name: hami-device-node-config, optional: true}  # for filterDevices: examples/node-config.yaml
