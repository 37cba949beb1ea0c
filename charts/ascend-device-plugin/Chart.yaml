apiVersion: v2
# The name is part of the DaemonSet's selector, which an upgrade from the Go plugin's chart cannot change.
name: ascend-device-plugin
description: Kubernetes device plugin for Huawei Ascend NPUs, for HAMi, Volcano or the default scheduler
type: application
version: 0.4.0
appVersion: v0.4.0
kubeVersion: ">=1.18.0-0"
