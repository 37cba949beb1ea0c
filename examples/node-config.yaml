# Per-node settings. Edits take effect without a restart. Running pods keep their chips.
# In standalone mode only filterDevices counts.
apiVersion: v1
kind: ConfigMap
metadata:
  name: hami-device-node-config
  namespace: kube-system
data:
  node-config.yaml: |
    nodes:
    - name: npu-node-a
      hami-vnpu-core: true  # soft slices; the older form of hamiVnpuMode: hami-core
      vDeviceCount: 10  # containers for each chip
    - name: npu-node-b
      hamiVnpuMode: template
      filterDevices:
        index: [7]  # card IDs, as in npu-smi -i
        uuid: [D25BF66C-00C024B1-4F0DA293-82528485-104301E3]
    - name: npu-infer-*  # a pattern
      hamiVnpuMode: hami-core
