"""The manual's procedures, as an operator types them.

NODE is the node's name, NAMESPACE the plugin's, WORD the chips' commonWord, and RELEASE the Helm release.
"""

import os

from testbed.cluster.cluster import NODE
from testbed.standins.driver import PROJECT
from testbed.standins.process import run
from tests.e2e.conftest import WORD

# A DaemonSet makes the next pod only when the last one has gone, so there may be none to wait for at first.
REPLACE_POD = """
PLUGIN="-n $NAMESPACE -l app.kubernetes.io/component=hami-ascend-device-plugin --field-selector spec.nodeName=$NODE"
kubectl delete pod $PLUGIN
until kubectl wait pod $PLUGIN --for=condition=Ready; do sleep 2; done
"""
REMOVE_REPORT = """
kubectl annotate node $NODE hami.io/node-register-$WORD- hami.io/node-handshake-$WORD- hami-vnpu-core- hami.io/enpu-
"""

HOLD_MANIFEST = "sed 's/updateStrategy: .*/updateStrategy: {type: OnDelete}/' daemonset.yaml | kubectl apply -f -"
HOLD_RELEASE = """
helm upgrade $RELEASE charts/ascend-device-plugin -n $NAMESPACE --reset-then-reuse-values \
  --set updateStrategy.type=OnDelete
"""
UPDATE_ONE_NODE = f"""
kubectl cordon $NODE
{REPLACE_POD}
kubectl uncordon $NODE
"""
CONTINUE_MANIFEST = "kubectl apply -f daemonset.yaml"
CONTINUE_RELEASE = """
helm upgrade $RELEASE charts/ascend-device-plugin -n $NAMESPACE --reset-then-reuse-values \
  --set updateStrategy=null
"""
UNDO_MANIFEST = """
kubectl -n $NAMESPACE rollout undo daemonset/hami-ascend-device-plugin
kubectl -n $NAMESPACE patch daemonset/hami-ascend-device-plugin \
  -p '{"spec": {"updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}}'
"""
UNDO_RELEASE = "helm rollback $RELEASE -n $NAMESPACE"

# For a cluster that has both manifests.
NODE_TO_STANDALONE = f"""
kubectl drain $NODE --ignore-daemonsets --delete-emptydir-data --force
kubectl label node $NODE ascend- ascend-device-plugin/standalone-
PLUGIN="-n $NAMESPACE -l app.kubernetes.io/component=ascend-device-plugin-standalone"
until kubectl wait pod $PLUGIN --field-selector spec.nodeName=$NODE --for=condition=Ready; do sleep 2; done
{REMOVE_REPORT}
kubectl uncordon $NODE
"""
# If both labels changed at once, the new pod would meet the old one's anti-affinity, and stay Pending for minutes.
NODE_TO_SCHEDULER = """
kubectl drain $NODE --ignore-daemonsets --delete-emptydir-data --force
kubectl label node $NODE --overwrite ascend-device-plugin/standalone=off
OLD="-n $NAMESPACE -l app.kubernetes.io/component=ascend-device-plugin-standalone"
kubectl delete pod $OLD --field-selector spec.nodeName=$NODE --ignore-not-found
kubectl label node $NODE --overwrite ascend=on
kubectl apply -f daemonset.yaml
PLUGIN="-n $NAMESPACE -l app.kubernetes.io/component=hami-ascend-device-plugin"
until kubectl wait pod $PLUGIN --field-selector spec.nodeName=$NODE --for=condition=Ready; do sleep 2; done
kubectl uncordon $NODE
"""
RELEASE_TO_STANDALONE = f"""
kubectl drain $NODE --ignore-daemonsets --delete-emptydir-data --force
helm upgrade $RELEASE charts/ascend-device-plugin -n $NAMESPACE --reset-then-reuse-values --set standalone=true
{REPLACE_POD}
{REMOVE_REPORT}
kubectl uncordon $NODE
"""

# The plugin keeps the driver's library and device nodes open, so it has to leave while the driver is replaced.
BEFORE_DRIVER_UPGRADE = """
kubectl drain $NODE --ignore-daemonsets --delete-emptydir-data --force
kubectl label node $NODE --overwrite ascend-device-plugin/standalone=off
PLUGIN="-n $NAMESPACE -l app.kubernetes.io/component=ascend-device-plugin-standalone"
kubectl delete pod $PLUGIN --field-selector spec.nodeName=$NODE --ignore-not-found
"""
AFTER_DRIVER_UPGRADE = """
kubectl label node $NODE ascend-device-plugin/standalone-
PLUGIN="-n $NAMESPACE -l app.kubernetes.io/component=ascend-device-plugin-standalone"
until kubectl wait pod $PLUGIN --field-selector spec.nodeName=$NODE --for=condition=Ready; do sleep 2; done
sleep 15
kubectl -n $NAMESPACE exec $(kubectl get pod $PLUGIN --field-selector spec.nodeName=$NODE -o name) \
  -- ascend-device-plugin --check
kubectl uncordon $NODE
"""

UNINSTALL = """
kubectl delete -f daemonset.yaml --ignore-not-found --cascade=foreground
kubectl delete -f daemonset-standalone.yaml --ignore-not-found --cascade=foreground
"""
REMOVE_FROM_NODE = f"""
{REMOVE_REPORT}
kubectl annotate node $NODE ascend-device-plugin/cordon-
kubectl label node $NODE ascend- ascend-device-plugin/standalone- \
  node.kubernetes.io/npu.chip.name- huawei.com/driver.version-
kubectl label node $NODE accelerator- mind-cluster/npu-chip-memory- \
  huawei.com/npu.chip.name- huawei.com/npu.driver.version- huawei.com/npu.chip.memory-
"""
AFTER_THE_LAST_NODE = """
kubectl delete runtimeclass ascend --ignore-not-found
kubectl -n $NAMESPACE delete configmap hami-device-node-config --ignore-not-found
"""
REMOVE_FROM_HOST = """
rm -rf /usr/local/hami-vnpu-core /usr/local/hami-shared-region
rm -rf /var/lib/kubelet/device-plugins/ascend-device-plugin
"""


def follow(cluster, commands, namespace="kube-system", directory=PROJECT, **more):
    """Run them in a shell that stops at the first failure. Returns their output."""
    variables = {"NODE": NODE, "NAMESPACE": namespace, "WORD": WORD, "RELEASE": "npu", **more}
    environment = {"PATH": os.environ["PATH"], "HOME": str(cluster.directory), "KUBECONFIG": cluster.kubeconfig}
    return run("bash", "-euo", "pipefail", "-c", commands, cwd=directory, env={**environment, **variables}, timeout=400)
