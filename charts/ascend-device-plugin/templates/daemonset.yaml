apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "plugin.daemonSetName" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "plugin.labels" . | nindent 4 }}
spec:
  {{- if .Values.updateStrategy }}
  updateStrategy: {{- toYaml .Values.updateStrategy | nindent 4 }}
  {{- else if semverCompare ">=1.22.0-0" .Capabilities.KubeVersion.Version }}
  updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- end }}
  selector:
    matchLabels: {{- include "plugin.identity" . | nindent 6 }}
      hami.io/webhook: ignore
  template:
    metadata:
      labels: {{- include "plugin.identity" . | nindent 8 }}
        hami.io/webhook: ignore
    spec:
      serviceAccountName: {{ include "plugin.accountName" . }}
      priorityClassName: system-node-critical
      {{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
      - name: device-plugin
        image: {{ include "plugin.image" . | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy | default "IfNotPresent" }}
        args:
        {{- if .Values.standalone }}
        - --standalone
        - --pass_device_specs
        {{- else }}
        - --config_file=/etc/ascend-device-plugin/devices
        {{- end }}
        - --node_config_file=/etc/ascend-device-plugin/nodes
        {{- with .Values.resourceName }}
        {{- if not $.Values.standalone }}
        {{- fail "resourceName needs standalone=true. Under HAMi or Volcano, the device config names the resource." }}
        {{- end }}
        - --resource_name={{ . }}
        {{- end }}
        {{- if eq (toString .Values.mountDriver) "false" }}
        - --mount_driver=false
        {{- end }}
        {{- with include "plugin.inheritedArgs" . | trim }}
        {{- . | nindent 8 }}
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        securityContext:
          privileged: true
        resources: {{- toYaml (.Values.resources | default dict) | nindent 10 }}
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
        - {name: host-etc, mountPath: /host/etc, readOnly: true}
        - {name: host-usr, mountPath: /host/usr, readOnly: true}
        {{- if .Values.standalone }}
        - {name: queue-schedule, mountPath: /host/var/queue_schedule, readOnly: true}
        {{- end }}
        - {name: host-cgroup, mountPath: /host/sys/fs/cgroup, readOnly: true}
        - {name: host-dev, mountPath: /host/dev, readOnly: true}
        {{- if not .Values.standalone }}
        - {name: hami-vnpu-core, mountPath: /usr/local/hami-vnpu-core}
        - {name: hami-shared-region, mountPath: /usr/local/hami-shared-region}
        - {name: ascend-config, mountPath: /etc/ascend-device-plugin/devices, readOnly: true}
        {{- end }}
        - {name: ascend-node-config, mountPath: /etc/ascend-device-plugin/nodes, readOnly: true}
      volumes:
      - name: device-plugin
        hostPath: {path: /var/lib/kubelet/device-plugins}
      - name: pod-resource
        hostPath: {path: {{ .Values.podResourcesPath | default "/var/lib/kubelet/pod-resources" | quote }}}
      - name: hiai-driver
        hostPath: {path: /usr/local/Ascend/driver}
      - name: host-etc
        hostPath: {path: /etc}
      - name: host-usr
        hostPath: {path: /usr}
      {{- if .Values.standalone }}
      - name: queue-schedule
        hostPath: {path: /var/queue_schedule, type: DirectoryOrCreate}
      {{- end }}
      - name: host-cgroup
        hostPath: {path: /sys/fs/cgroup}
      - name: host-dev
        hostPath: {path: /dev}
      {{- if not .Values.standalone }}
      - name: hami-vnpu-core
        hostPath: {path: /usr/local/hami-vnpu-core, type: DirectoryOrCreate}
      - name: hami-shared-region
        hostPath: {path: /usr/local/hami-shared-region, type: DirectoryOrCreate}
      - name: ascend-config
        configMap: {name: {{ include "plugin.deviceConfigMapName" . | quote }}, optional: true}
      {{- end }}
      - name: ascend-node-config
        configMap: {name: {{ include "plugin.nodeConfigMapName" . | quote }}, optional: true}
