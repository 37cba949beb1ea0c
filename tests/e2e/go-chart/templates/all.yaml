apiVersion: v1
kind: ConfigMap
metadata: {name: hami-scheduler-device}
data: {device-config.yaml: {{ tpl .Values.deviceConfig . | toJson }}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: hami-device-node-config}
data: {node-config.yaml: {{ toJson .Values.nodeConfig }}}
---
apiVersion: node.k8s.io/{{ semverCompare "<1.20.0-0" .Capabilities.KubeVersion.Version | ternary "v1beta1" "v1" }}
kind: RuntimeClass
metadata: {name: ascend}
handler: ascend
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: hami-ascend}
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
subjects: [{kind: ServiceAccount, name: hami-ascend, namespace: {{ .Release.Namespace }}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: hami-ascend-device-plugin}
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/component: hami-ascend-device-plugin
      app.kubernetes.io/instance: {{ .Release.Name }}
      app.kubernetes.io/name: ascend-device-plugin
      hami.io/webhook: ignore
  template:
    metadata: {labels: *labels}
    spec:
      serviceAccountName: hami-ascend
      priorityClassName: system-node-critical
      nodeSelector: {{ toJson .Values.nodeSelector }}
      containers:
      - name: device-plugin
        image: {{ .Values.image.repository }}:{{ .Values.image.tag }}
        imagePullPolicy: IfNotPresent
        args: {{ toJson .Values.daemonSet.args }}
        env: [{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
        securityContext: {privileged: true}
        ports: [{name: monitorport, containerPort: 9395}]
        resources: {{ toJson .Values.resources }}
        volumeMounts:
        - {name: device-plugin, mountPath: /var/lib/kubelet/device-plugins}
        - {name: pod-resource, mountPath: /var/lib/kubelet/pod-resources}
        - {name: hiai-driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
        - {name: ascend-config, mountPath: /device-config.yaml, subPath: device-config.yaml}
        - {name: ascend-node-config, mountPath: /node-config.yaml, subPath: node-config.yaml}
      volumes:
      - {name: device-plugin, hostPath: {path: /var/lib/kubelet/device-plugins}}
      - {name: pod-resource, hostPath: {path: /var/lib/kubelet/pod-resources}}
      - {name: hiai-driver, hostPath: {path: /usr/local/Ascend/driver}}
      - {name: ascend-config, configMap: {name: hami-scheduler-device}}
      - {name: ascend-node-config, configMap: {name: hami-device-node-config}}
