# A manifest of the form that HAMi's Go plugin 1.4 has: its names, permissions, arguments and mounts.
apiVersion: v1
kind: ServiceAccount
metadata: {name: hami-ascend, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: hami-ascend}
rules:
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, update, patch]}
- {apiGroups: [""], resources: [nodes], verbs: [get, update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: hami-ascend}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hami-ascend}
subjects: [{kind: ServiceAccount, name: hami-ascend, namespace: kube-system}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: hami-ascend-device-plugin, namespace: kube-system}
spec:
  selector:
    matchLabels: &labels {app.kubernetes.io/component: hami-ascend-device-plugin, hami.io/webhook: ignore}
  template:
    metadata: {labels: *labels}
    spec:
      serviceAccountName: hami-ascend
      priorityClassName: system-node-critical
      nodeSelector: {ascend: "on"}
      containers:
      - name: device-plugin
        image: localhost/earlier-plugin:test
        imagePullPolicy: IfNotPresent
        args: [--config_file, /device-config.yaml, --v=4]
        env: [{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
        securityContext: {privileged: true}
        ports: [{name: monitorport, containerPort: 9395}]
        resources:
          requests: {cpu: 500m, memory: 500Mi}
          limits: {cpu: 500m, memory: 500Mi}
        volumeMounts:
        - {name: device-plugin, mountPath: /var/lib/kubelet/device-plugins}
        - {name: pod-resource, mountPath: /var/lib/kubelet/pod-resources}
        - {name: hiai-driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
        - {name: host-sbin, mountPath: /usr/local/sbin, readOnly: true}
        - {name: log-path, mountPath: /var/log/mindx-dl/devicePlugin}
        - {name: tmp, mountPath: /tmp}
        - {name: hami-shared-region, mountPath: /usr/local/hami-shared-region}
        - {name: hami-vnpu-core, mountPath: /usr/local/hami-vnpu-core}
        - {name: ascend-config, mountPath: /device-config.yaml, subPath: device-config.yaml}
        - {name: ascend-node-config, mountPath: /node-config.yaml, subPath: node-config.yaml}
      volumes:
      - {name: device-plugin, hostPath: {path: /var/lib/kubelet/device-plugins}}
      - {name: pod-resource, hostPath: {path: /var/lib/kubelet/pod-resources}}
      - {name: hiai-driver, hostPath: {path: /usr/local/Ascend/driver}}
      - {name: host-sbin, hostPath: {path: /usr/local/sbin}}
      - {name: log-path, hostPath: {path: /var/log/mindx-dl/devicePlugin}}
      - {name: tmp, hostPath: {path: /var/tmp}}
      - {name: hami-shared-region, hostPath: {path: /usr/local/hami-shared-region}}
      - {name: hami-vnpu-core, hostPath: {path: /usr/local/hami-vnpu-core}}
      - {name: ascend-config, configMap: {name: hami-scheduler-device}}
      - {name: ascend-node-config, configMap: {name: hami-device-node-config}}
