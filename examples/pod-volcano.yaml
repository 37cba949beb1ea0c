# A template slice under Volcano. Apply volcano-configmap.yaml first.
apiVersion: v1
kind: Pod
metadata:
  name: npu-volcano
spec:
  schedulerName: volcano
  # runtimeClassName: ascend  # if Ascend Docker Runtime is not the default runtime: see runtimeclass.yaml
  restartPolicy: Never
  containers:
  - name: main
    image: ubuntu:22.04  # replace it with your CANN image
    command: [sh, -c, "env | grep -E '^(ASCEND|NPU)_'; ls /dev/*davinci*; sleep infinity"]
    resources:
      limits:
        huawei.com/Ascend910B3: "1"
        huawei.com/Ascend910B3-memory: "16384"
