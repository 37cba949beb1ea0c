# Per-node settings. Edits take effect without a restart. Drain a node before you hide a chip or lower its slots.
apiVersion: v1
kind: ConfigMap
metadata:
  name: hami-device-node-config
  namespace: kube-system
data:
  node-config.yaml: |
    nodes:
    - name: npu-node-a
      hami-vnpu-core: true  # an entry without this key means false
      vDeviceCount: 10
    - name: npu-node-b
      hami-vnpu-core: false
      filterDevices:
        index: [7]  # card IDs, as in npu-smi -i
        uuid: [D25BF66C-00C024B1-4F0DA293-82528485-104301E3]
