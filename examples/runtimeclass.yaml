# For nodes where Ascend Docker Runtime is not the default runtime. Pods then need `runtimeClassName: ascend`.
# Keep it when you remove the plugin: without it, no pod that names it can be created.
apiVersion: node.k8s.io/v1  # before Kubernetes 1.20: v1beta1
kind: RuntimeClass
metadata:
  name: ascend
handler: ascend
