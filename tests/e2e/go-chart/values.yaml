# Every key that a release of the Go chart carries. The template uses only those that the tests set.
image: {repository: projecthami/ascend-device-plugin, tag: "", pullPolicy: IfNotPresent}
nameOverride: ""
fullnameOverride: ""
daemonSet: {name: hami-ascend-device-plugin, args: [--config_file, /device-config.yaml, --v=4]}
rbac: {name: hami-ascend}
serviceAccount: {create: true, name: hami-ascend}
runtimeClass: {create: true, name: ascend, handler: ascend}
nodeSelector: {ascend: "on"}
resources:
  requests: &size {cpu: 500m, memory: 500Mi}
  limits: *size
config: {create: true, deviceConfigMapName: hami-scheduler-device, existingDeviceConfigMapName: ""}
nodeConfigMap: {create: true, name: hami-device-node-config}
nodeConfig: "nodes: []"
hamiVnpuCore: {enabled: false}
deviceConfig: |-
  vnpus:
    hamiVnpuCore: {{ .Values.hamiVnpuCore.enabled }}
    configs:
    - chipName: 910B3
      commonWord: Ascend910B3
      resourceName: huawei.com/Ascend910B3
      resourceMemoryName: huawei.com/Ascend910B3-memory
      memoryAllocatable: 65536
      memoryCapacity: 65536
      aiCore: 20
      templates: [{name: vir05_1c_16g, memory: 16384, aiCore: 5}]
