# Four whole 910B3 chips. Templates cannot span chips, so leave the memory out.
apiVersion: v1
kind: Pod
metadata:
  name: npu-several-chips
spec:
  # runtimeClassName: ascend  # if Ascend Docker Runtime is not the default runtime: see runtimeclass.yaml
  restartPolicy: Never
  containers:
  - name: main
    image: ubuntu:22.04  # replace it with your CANN image
    command: [sh, -c, "env | grep -E '^(ASCEND|NPU)_'; ls /dev/*davinci*; sleep infinity"]
    resources:
      limits:
        huawei.com/Ascend910B3: "4"
