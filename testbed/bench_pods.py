"""The parts of `make bench` that start real pods under the real kubelet."""

from __future__ import annotations

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from testbed.cluster import PATIENCE_SECONDS, Cluster
from testbed.driver import PROJECT
from testbed.process import until
from testbed.rig import NODE
from testbed.scheduler import LOCK, Json

TEMPLATE = "vir05_1c_16g"
SLICES_PER_CHIP = 4
PLUGIN_IMAGE = "localhost/ascend-device-plugin:latest"
DAEMONSET_PATH = "/apis/apps/v1/namespaces/kube-system/daemonsets/hami-ascend-device-plugin"
PLUGIN_PODS_PATH = "/api/v1/namespaces/kube-system/pods"
RIGHT = "ran on its chip"


def time_burst(cluster: Cluster, pod_count: int) -> None:
    """Pods that are each bound as soon as the node lock is free."""
    plugin = cluster.start_plugin()
    requests_before = len(cluster.list_plugin_requests())
    started = time.monotonic()
    for number in range(pod_count):
        cluster.assign(f"burst-{number}", cluster.ask(number // SLICES_PER_CHIP, template=TEMPLATE))
    until(lambda: not cluster.lock(), every=0.005)
    seconds = time.monotonic() - started
    phases = Counter(cluster.wait_for_pod(f"burst-{number}")["phase"] for number in range(pod_count))
    requests = len(cluster.list_plugin_requests()) - requests_before
    cluster.delete_pods()

    floor_seconds = time_burst_without_npus(cluster, pod_count)
    print(f"burst of {pod_count} pods, first lock to last release: {seconds:.1f} s, floor {floor_seconds:.1f} s")
    print(f"  pods: {dict(phases)}; warnings: {plugin.log().count('WARNING')}")
    print(f"  API requests a pod, periodic reports included: {requests / pod_count:.2f}")
    cluster.reset()


def time_burst_without_npus(cluster: Cluster, pod_count: int) -> float:
    def is_admitted(name: str) -> bool:
        return name in cluster.list_device_ids()

    started = time.monotonic()
    for number in range(pod_count):
        cluster.assign(f"plain-{number}", cluster.ask())
        until(partial(is_admitted, f"plain-{number}"), every=0.015)
        cluster.annotate_node({LOCK: None})
    return time.monotonic() - started


def count_update_failures(cluster: Cluster, surge_pod_count: int, plain_pod_count: int) -> None:
    """Roll the real DaemonSet again and again while pods arrive: as shipped, then as before Kubernetes 1.22."""
    cluster.images.build_python()
    cluster.images.build_plugin(PLUGIN_IMAGE)
    cluster.images.load(PLUGIN_IMAGE)
    cluster.kubectl("apply", "-f", PROJECT / "examples/volcano-configmap.yaml")
    cluster.kubectl("label", "node", NODE, "ascend=on")
    wait_for_rollout(cluster)
    until(cluster.report)

    if cluster.version >= (1, 22):
        update_while_pods_arrive(cluster, surge_pod_count, "with maxSurge")
    strategy = {"rollingUpdate": {"maxSurge": None, "maxUnavailable": 1}}
    cluster.api("PATCH", DAEMONSET_PATH, {"spec": {"updateStrategy": strategy}})
    update_while_pods_arrive(cluster, plain_pod_count, "without maxSurge")

    cluster.kubectl("label", "node", NODE, "ascend-")
    until(lambda: not cluster.api("GET", PLUGIN_PODS_PATH)["items"], PATIENCE_SECONDS, every=0.2)
    cluster.reset()


def update_while_pods_arrive(cluster: Cluster, pod_count: int, title: str) -> None:
    updates = 0
    with ThreadPoolExecutor(1) as executor:
        arrivals = executor.submit(create_a_pod_each_second, cluster, pod_count)
        while not arrivals.done():
            template = {"metadata": {"annotations": {"updated": str(time.time())}}}
            cluster.api("PATCH", DAEMONSET_PATH, {"spec": {"template": template}})
            wait_for_rollout(cluster)
            updates += 1
        arrivals.result()

    outcomes = Counter(wait_for_outcome(cluster, f"arrival-{number}") for number in range(pod_count))
    failures = pod_count - outcomes.pop(RIGHT, 0)
    print(f"rolling updates {title}: {failures} of {pod_count} pods failed in {updates} updates")
    for outcome, count in outcomes.most_common():
        print(f"  {count}: {outcome}")
    cluster.delete_pods()


def create_a_pod_each_second(cluster: Cluster, pod_count: int) -> None:
    """Without the node lock, as under Volcano: a lock would hold pods back while no plugin runs."""
    chance = random.Random(1)
    started = time.monotonic()
    for number in range(pod_count):
        due = started + number + chance.random()  # a fixed beat could always miss the gap between two plugins
        time.sleep(max(0, due - time.monotonic()))
        cluster.create_pod(make_self_checking_pod(cluster, f"arrival-{number}", number % len(cluster.driver.chips)))


def make_self_checking_pod(cluster: Cluster, name: str, physical_id: int) -> Json:
    """It ends at once, and succeeds only with the slice that it was assigned."""
    pod = cluster.make_pod(name, cluster.ask(physical_id, template=TEMPLATE))
    check = f'[ "$ASCEND_VISIBLE_DEVICES $ASCEND_VNPU_SPECS" = "{physical_id} {TEMPLATE}" ]'
    pod["spec"]["containers"][0]["command"] = ["sh", "-c", check]
    pod["spec"]["restartPolicy"] = "Never"
    return pod


def wait_for_outcome(cluster: Cluster, name: str) -> str:
    until(lambda: cluster.phase(name) in ("Succeeded", "Failed"), PATIENCE_SECONDS, every=0.1)
    status = cluster.pod(name)["status"]
    if status["phase"] == "Succeeded":
        return RIGHT
    if "reason" not in status:
        return "its container failed, or had a wrong slice"
    return f"{status['reason']}: {status['message']}"


def wait_for_rollout(cluster: Cluster) -> None:
    try:
        until(lambda: is_rolled_out(cluster), PATIENCE_SECONDS, every=0.2)
    except TimeoutError:
        print(cluster.kubectl("describe", "pods", "--namespace=kube-system"))
        print(cluster.kubectl("logs", "--namespace=kube-system", "--selector=hami.io/webhook", "--prefix"))
        raise


def is_rolled_out(cluster: Cluster) -> bool:
    """Whether the newest plugin is ready, and the one before it has gone."""
    daemonset = cluster.api("GET", DAEMONSET_PATH)
    status = daemonset["status"]
    return (
        status.get("observedGeneration") == daemonset["metadata"]["generation"]
        and status.get("updatedNumberScheduled") == 1
        and status.get("numberAvailable") == 1
        and len(cluster.api("GET", PLUGIN_PODS_PATH)["items"]) == 1
    )
