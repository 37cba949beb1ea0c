# One whole 910B3. HAMi's webhook sends the pod to its scheduler.
apiVersion: v1
kind: Pod
metadata:
  name: npu-whole-chip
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
