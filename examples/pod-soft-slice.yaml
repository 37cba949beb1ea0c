# Any amount of memory and a weight for compute, on a node with soft slicing on: see docs/sharing.md.
apiVersion: v1
kind: Pod
metadata:
  name: npu-soft-slice
  annotations:
    huawei.com/vnpu-mode: hami-core
spec:
  # runtimeClassName: ascend  # if Ascend Docker Runtime is not the default runtime: see runtimeclass.yaml
  restartPolicy: Never
  containers:
  - name: main
    image: ubuntu:22.04  # replace it with your CANN image
    command: [sh, -c, "env | grep -E '^(ASCEND|NPU)_'; ls /dev/*davinci*; sleep infinity"]
    resources:
      limits:
        huawei.com/Ascend910B3: "1"
        huawei.com/Ascend910B3-memory: "10000"
        huawei.com/Ascend910B3-core: "40"
