# The keys of the Go plugin's chart mean the same here.

image:
  repository: localhost/ascend-device-plugin  # what `make image` builds
  tag: ""  # empty means the chart's appVersion; give a number with --set-string
  pullPolicy: IfNotPresent
imagePullSecrets: []  # [{name: my-registry}]

# Whole chips for the default scheduler, without HAMi or Volcano. To change it in a release: drain the nodes,
# upgrade, delete the plugin's pods, and uncordon the nodes.
standalone: false
# In standalone mode, the name that pods ask for, such as huawei.com/ascend-1980. Empty means the name that Huawei's
# plugin uses. Change it in the same way as `standalone`.
resourceName: ""
# With false, containers get no driver files from the plugin.
mountDriver: true

# More flags, such as --npu_exporter_metrics. docs/reference.md lists them.
extraArgs: []

# Empty starts the new plugin on each node before it stops the old one, from Kubernetes 1.22 on.
# With {type: OnDelete} a node is updated only when you delete its plugin's pod: use that for a canary.
updateStrategy: {}

nodeSelector:
  ascend: "on"
tolerations:  # NPU nodes are often tainted to keep other work off them
- {operator: Exists, effect: NoSchedule}
affinity: {}

resources:
  requests: {cpu: 100m, memory: 64Mi}  # with less CPU, pods can fail during an update on a busy node
  limits: {memory: 500Mi}

# The host's directory pod-resources/, under the kubelet's --root-dir.
podResourcesPath: /var/lib/kubelet/pod-resources

# The two ConfigMaps, in the release's namespace. Unless `create` says otherwise, the chart makes one only if you give
# its content, and keeps one that the release already has. `create: false` deletes that.
config:
  existingDeviceConfigMapName: ""  # mount this one, not deviceConfigMapName
  deviceConfigMapName: hami-scheduler-device  # HAMi's chart makes it
  # create: true
deviceConfig: ""  # as in config.yaml; it may use Helm's template syntax

# These two are written into the device ConfigMap of this release. If there is none, the chart makes one from
# config.yaml. If HAMi's chart has made the ConfigMap, set them there instead. Empty and 0 change nothing.
hamiVnpuMode: ""  # template or hami-core
deviceSplitCount: 0  # containers for each chip in hami-core mode; the plugin's default is 10

# Only for a deviceConfig that refers to them, as the Go chart's does.
hamiVnpuCore:
  enabled: false
  defaultPolicy: spatial
  deviceCoreScaling: 1
enpu:
  defaultPolicy: elastic  # for the scheduler: this plugin does not serve ENPU

nodeConfigMap:
  name: hami-device-node-config
  # create: true
nodeConfig: ""  # as in examples/node-config.yaml; empty keeps the current one, and "nodes: []" clears it

# One that exists already is left alone. No upgrade or uninstall deletes it, since workloads may name it.
runtimeClass:
  create: true
  name: ascend
  handler: ascend

# For the Prometheus Operator. The labels are whatever your Prometheus selects on.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap that Grafana's sidecar finds by its label grafana_dashboard.
dashboard:
  enabled: false
  labels: {}

# A second release in one cluster needs other names. An empty one means fullnameOverride, else the chart's name.
daemonSet:
  name: hami-ascend-device-plugin
  args: []  # as extraArgs, but --config_file and --node_config_file are dropped: the chart sets those
rbac:
  name: hami-ascend
serviceAccount:
  create: true
  name: hami-ascend
nameOverride: ""
fullnameOverride: ""
