# Tries the plugin on one NPU node, beside the plugin that serves that node today. It only reads, and prints one report.
# docs/install.md is the guide, and shows how to choose the node. These commands bring the report, even of a trial that
# crashes in the driver:
#
#   kubectl apply -f examples/trial.yaml
#   until kubectl -n kube-system get job/ascend-device-plugin-trial \
#     -o jsonpath='{.status.succeeded}{.status.failed}' | grep -q 1; do sleep 2; done
#   kubectl -n kube-system logs job/ascend-device-plugin-trial > report.txt
#   kubectl delete -f examples/trial.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ascend-device-plugin-trial
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ascend-device-plugin-trial
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [get]
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ascend-device-plugin-trial
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ascend-device-plugin-trial
subjects:
- kind: ServiceAccount
  name: ascend-device-plugin-trial
  namespace: kube-system
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ascend-device-plugin-trial
  namespace: kube-system
spec:
  backoffLimit: 0  # the log of a second try would hide the report of a crash
  template:
    metadata:
      labels:
        hami.io/webhook: ignore
    spec:
      serviceAccountName: ascend-device-plugin-trial
      restartPolicy: Never
      # To choose the node, uncomment the next line, and replace my-node there and in the last term below.
      # nodeName: my-node
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:  # a node needs only one of these
            # The Go plugin's nodes.
            - matchExpressions: [{key: ascend, operator: In, values: ["on"]}]
            # The nodes of Huawei's plugin.
            - matchExpressions: [{key: node.kubernetes.io/npu.chip.name, operator: Exists}]
            - matchExpressions:
              - key: accelerator
                operator: In
                values: [huawei-Ascend910, huawei-Ascend310P, huawei-Ascend310, huawei-npu]
            - matchFields: [{key: metadata.name, operator: In, values: [my-node]}]
      tolerations:  # NPU nodes are often tainted to keep other work off them
      - {operator: Exists, effect: NoSchedule}
      containers:
      - name: trial
        image: localhost/ascend-device-plugin:v0.4.0
        imagePullPolicy: IfNotPresent
        args:
        - --trial
        - --config_file=/etc/ascend-device-plugin/devices
        - --node_config_file=/etc/ascend-device-plugin/nodes
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        securityContext:
          privileged: true  # an unprivileged container sees only its own chips, and claims them
        resources:
          requests: {cpu: 100m, memory: 64Mi}
          limits: {memory: 500Mi}
        volumeMounts:
        - {name: device-plugin, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
        - {name: pod-resource, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
        - {name: hiai-driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
        - {name: host-etc, mountPath: /host/etc, readOnly: true}
        - {name: host-usr, mountPath: /host/usr, readOnly: true}
        - {name: host-var, mountPath: /host/var, readOnly: true}
        - {name: host-cgroup, mountPath: /host/sys/fs/cgroup, readOnly: true}
        - {name: host-dev, mountPath: /host/dev, readOnly: true}
        - {name: ascend-config, mountPath: /etc/ascend-device-plugin/devices, readOnly: true}
        - {name: ascend-node-config, mountPath: /etc/ascend-device-plugin/nodes, readOnly: true}
      # With the type Directory, a path that the host lacks is not created. The pod waits, and its events name the path.
      volumes:
      - name: device-plugin
        hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
      - name: pod-resource
        hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}  # under the kubelet's --root-dir
      - name: hiai-driver
        hostPath: {path: /usr/local/Ascend/driver, type: Directory}
      - name: host-etc
        hostPath: {path: /etc, type: Directory}
      - name: host-usr
        hostPath: {path: /usr, type: Directory}
      - name: host-var
        hostPath: {path: /var, type: Directory}
      - name: host-cgroup
        hostPath: {path: /sys/fs/cgroup, type: Directory}
      - name: host-dev
        hostPath: {path: /dev, type: Directory}
      - name: ascend-config
        configMap: {name: hami-scheduler-device, optional: true}  # without it, the trial is of standalone mode
      - name: ascend-node-config
        configMap: {name: hami-device-node-config, optional: true}
