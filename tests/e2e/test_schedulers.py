"""Pods placed by HAMi's and Volcano's real schedulers get what those assigned.

Set HAMI_SCHEDULER or VOLCANO_SCHEDULER to the absolute path of that scheduler's program.
"""

import os
import shutil
import sys
from collections import Counter
from functools import partial

import pytest

from testbed.cluster.live_schedulers import RESOURCE, Hami, Volcano, load_example_pod
from testbed.standins.driver import PROJECT
from testbed.standins.process import until
from testbed.standins.scheduler import LOCK
from tests.e2e.conftest import WORD
from tests.e2e.gates import list_started_containers

ASSIGNMENT = f"hami.io/{WORD}-devices-allocated"
BIND_PHASE = "hami.io/bind-phase"
HANDSHAKE = f"hami.io/node-handshake-{WORD}"
CHIP_MIB = 65536
TEMPLATES_BY_MIB = {16384: "vir05_1c_16g", 32768: "vir10_3c_32g"}
MEMORY_ONLY = {f"{RESOURCE}-memory": "16384"}
BINDING_SECONDS = 300  # HAMi binds a pod every few seconds, and kube-scheduler backs off meanwhile
REPORTING_HOURLY = (sys.executable, "-c", "import ascend_device_plugin as p; p.REPORT_SECONDS = 3600; p.run()")


def needs(variable):
    return pytest.mark.skipif(not os.environ.get(variable), reason=f"set {variable} to the path of its program")


needs_hami = needs("HAMI_SCHEDULER")
needs_volcano = needs("VOLCANO_SCHEDULER")


@pytest.fixture
def hami(cluster, tmp_path):
    scheduler = Hami(cluster, os.environ["HAMI_SCHEDULER"], tmp_path)
    yield scheduler
    scheduler.uninstall()
    print(scheduler.workspace.read_log_ends())


@pytest.fixture
def volcano(cluster, tmp_path):
    scheduler = Volcano(cluster, os.environ["VOLCANO_SCHEDULER"], tmp_path)
    yield scheduler
    scheduler.uninstall()
    print(scheduler.workspace.read_log_ends())


def read_assignment(cluster, name):
    """The physical ID and MiB of each chip that the scheduler gave to a pod's first app container."""
    until(lambda: cluster.pod(name)["spec"].get("nodeName"), BINDING_SECONDS, every=0.2)
    physical_ids = {chip["uuid"]: physical_id for physical_id, chip in cluster.driver.chips.items()}
    entries = cluster.pod(name)["metadata"]["annotations"][ASSIGNMENT].split(";")[0].rstrip(":").split(":")
    memory_by_chip = {}
    for entry in entries:
        uuid, _, memory_mib, _ = entry.split(",")
        memory_by_chip[physical_ids[uuid]] = int(memory_mib)
    return memory_by_chip


def check_pod(cluster, name, chip_count, memory_mib):
    """The scheduler assigned what the pod asked for, and the container has just that. Returns the assignment."""
    assignment = read_assignment(cluster, name)
    assert list(assignment.values()) == [memory_mib] * chip_count
    env = cluster.read_env(name, "main")
    visible = [int(physical_id) for physical_id in env.pop("ASCEND_VISIBLE_DEVICES").split(",")]
    assert sorted(visible) == sorted(assignment)
    if memory_mib == CHIP_MIB:
        assert env == {}
    else:
        assert env == {"ASCEND_VNPU_SPECS": TEMPLATES_BY_MIB[memory_mib]}
    return assignment


def run_examples(cluster, scheduler, template_example):
    scheduler.submit(load_example_pod("pod-whole-chip.yaml", "whole"))
    scheduler.submit(load_example_pod("pod-several-chips.yaml", "several"))
    scheduler.submit(load_example_pod(template_example, "template"))
    chips = [
        *check_pod(cluster, "whole", 1, CHIP_MIB),
        *check_pod(cluster, "several", 4, CHIP_MIB),
        *check_pod(cluster, "template", 1, 16384),
    ]
    assert len(set(chips)) == 6


def run_burst(cluster, scheduler, sizes_mib):
    for number, memory_mib in enumerate(sizes_mib):
        pod = load_example_pod("pod-template.yaml", f"burst-{number}")
        pod["spec"]["containers"][0]["resources"]["limits"][f"huawei.com/{WORD}-memory"] = str(memory_mib)
        scheduler.submit(pod)
    used_mib = Counter()
    for number, memory_mib in enumerate(sizes_mib):
        used_mib.update(check_pod(cluster, f"burst-{number}", 1, memory_mib))
    assert max(used_mib.values()) <= CHIP_MIB


def wait_for_plugin_patch(cluster, name):
    until(lambda: cluster.pod(name)["metadata"]["annotations"][BIND_PHASE] == "success")


def read_refusal(cluster, name):
    status = cluster.wait_for_pod(name)
    assert status.get("reason") == "UnexpectedAdmissionError"
    return status["message"]


def copy_pod(cluster, name, new_name):
    """As `kubectl get -o yaml` with a new name: it keeps the node and all annotations."""
    pod = cluster.pod(name)
    return {"metadata": {"name": new_name, "annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}


def make_pod_with_npu_init_container(**limits_by_app_container):
    pod = load_example_pod("pod-whole-chip.yaml", "mixed")
    [container] = pod["spec"]["containers"]
    pod["spec"]["initContainers"] = [{**container, "name": "init", "command": ["env"]}]
    pod["spec"]["containers"] = [
        {**container, "name": name, "command": ["sh", "-c", "env; sleep infinity"], "resources": {"limits": limits}}
        for name, limits in limits_by_app_container.items()
    ]
    return pod


@needs_hami
def test_hami_runs_the_example_pods(cluster, hami):
    plugin = cluster.start_plugin()
    hami.install()
    run_examples(cluster, hami, "pod-template.yaml")
    until(lambda: LOCK not in cluster.node_annotations())
    assert "WARNING" not in plugin.log()


@needs_hami
def test_hami_runs_the_soft_slice_example(cluster, hami, tmp_path):
    assets = tmp_path / "assets"
    assets.mkdir()
    shutil.copy("/usr/local/Ascend/driver/lib64/common/libc_sec.so", assets / "libvnpu.so")
    (tmp_path / "nodes.yaml").write_text("nodes: [{name: npu-node-a, hami-vnpu-core: true}]")
    flags = [f"--node_config_file={tmp_path}/nodes.yaml", "--check_idle_vnpu_interval=1"]
    cluster.start_plugin(*flags, HAMI_VNPU_ASSETS_PATH=str(assets))
    hami.install()
    hami.submit(load_example_pod("pod-soft-slice.yaml", "soft"))

    [physical_id] = read_assignment(cluster, "soft")
    env = cluster.read_env("soft", "main")
    assert env["ASCEND_VISIBLE_DEVICES"] == str(physical_id)
    assert env["NPU_MEM_QUOTA"] == "10000"
    assert env["NPU_PRIORITY"] == "40"
    assert "ASCEND_VNPU_SPECS" not in env
    cluster.delete_pods()
    until(lambda: not os.listdir("/usr/local/hami-vnpu-core/containers"))


@needs_hami
def test_hami_burst_gets_its_assignments(cluster, hami):
    plugin = cluster.start_plugin()
    hami.install()
    run_burst(cluster, hami, [16384, 32768] * 6)
    until(lambda: LOCK not in cluster.node_annotations())
    assert "WARNING" not in plugin.log()


@needs_volcano
def test_volcano_runs_the_example_pods(cluster, volcano):
    plugin = cluster.start_plugin()
    volcano.install()
    run_examples(cluster, volcano, "pod-volcano.yaml")
    assert "WARNING" not in plugin.log()


@needs_volcano
def test_volcano_burst_fills_the_node_with_its_assignments(cluster, volcano):
    plugin = cluster.start_plugin()
    volcano.install()
    run_burst(cluster, volcano, [16384] * 32)
    assert "WARNING" not in plugin.log()


@needs_volcano
def test_volcano_gives_eight_pods_in_a_row_eight_chips(cluster, volcano):
    """Volcano 1.14.0 to 1.14.3 and 1.15.0 take a chip for free once its pod's -devices-to-allocate is emptied."""
    cluster.start_plugin()
    volcano.install()
    chips = []
    for number in range(8):
        name = f"whole-{number}"
        volcano.submit(load_example_pod("pod-whole-chip.yaml", name))
        chips += check_pod(cluster, name, 1, CHIP_MIB)
        wait_for_plugin_patch(cluster, name)
    assert sorted(chips) == list(range(8))


@needs_volcano
def test_volcano_pods_with_two_npu_containers_never_run_on_one_chip(cluster, volcano):
    """Volcano counts only a pod's first NPU container, so it assigns the second one's chip again."""

    def is_decided(name):
        return cluster.phase(name) == "Running" or cluster.events("ChipInUse", about=name)

    cluster.start_plugin()
    volcano.install()
    names = [f"pair-{number}" for number in range(5)]  # ten containers, for eight chips
    for name in names:
        pod = load_example_pod("pod-whole-chip.yaml", name)
        pod["spec"]["containers"].append({**pod["spec"]["containers"][0], "name": "second"})
        volcano.submit(pod)
        until(partial(is_decided, name), BINDING_SECONDS, every=0.2)
    started = [(name, container) for name in names for container in list_started_containers(cluster, name)]
    chips = [cluster.read_printed_env(*each)["ASCEND_VISIBLE_DEVICES"] for each in started]
    assert len(chips) == len(set(chips)) >= 2
    assert cluster.events("ChipInUse")


@needs_volcano
@pytest.mark.parametrize("limits", [MEMORY_ONLY, {RESOURCE: "0", **MEMORY_ONLY}], ids=["memory only", "count 0"])
def test_volcano_slot_of_a_container_without_npus_goes_to_no_other(cluster, volcano, limits):
    """Volcano assigns chips to `idle`, for which the kubelet makes no call, and none to the init container."""
    cluster.start_plugin()
    volcano.install()
    volcano.submit(make_pod_with_npu_init_container(main={RESOURCE: "1"}, idle=limits))

    [physical_id] = check_pod(cluster, "mixed", 1, CHIP_MIB)
    assert cluster.read_env("mixed", "init") == {"ASCEND_VISIBLE_DEVICES": str(physical_id)}
    assert cluster.read_env("mixed", "idle") == {}


@needs_volcano
def test_volcano_pod_whose_init_container_has_no_chip_to_borrow_is_refused(cluster, volcano):
    cluster.start_plugin()
    volcano.install()
    volcano.submit(make_pod_with_npu_init_container(idle=MEMORY_ONLY))

    assert list(read_assignment(cluster, "mixed").values()) == [16384]
    assert "init container" in read_refusal(cluster, "mixed")


@needs_volcano
def test_copy_of_a_volcano_pod_is_served_only_with_a_chip_of_its_own(cluster, volcano):
    cluster.start_plugin()
    volcano.install()
    volcano.submit(load_example_pod("pod-whole-chip.yaml", "original"))
    original = check_pod(cluster, "original", 1, CHIP_MIB)
    wait_for_plugin_patch(cluster, "original")

    cluster.create_pod(copy_pod(cluster, "original", "bound"))
    assert "is a copy" in read_refusal(cluster, "bound")

    unbound = copy_pod(cluster, "original", "unbound")
    del unbound["spec"]["nodeName"]
    volcano.submit(unbound)
    if read_assignment(cluster, "unbound") == original:  # up to 1.15, the bind restores the old annotations
        assert "is a copy" in read_refusal(cluster, "unbound")
    else:
        check_pod(cluster, "unbound", 1, CHIP_MIB)

    cleaned = copy_pod(cluster, "original", "cleaned")
    del cleaned["spec"]["nodeName"]
    annotations = cleaned["metadata"]["annotations"]
    for key in [RESOURCE, *(key for key in annotations if key.startswith("hami.io/"))]:
        del annotations[key]
    volcano.submit(cleaned)
    assert check_pod(cluster, "cleaned", 1, CHIP_MIB) != original


@needs_volcano
def test_pod_that_a_restarted_volcano_did_not_assign_brings_a_report_at_once(cluster, volcano):
    cluster.start_plugin(command=REPORTING_HOURLY, PYTHONPATH=str(PROJECT))
    volcano.install()
    volcano.kill()
    cluster.annotate_node({HANDSHAKE: None})
    volcano.submit(load_example_pod("pod-whole-chip.yaml", "early"))
    volcano.start()

    status = cluster.wait_for_pod("early")
    assert ASSIGNMENT not in cluster.pod("early")["metadata"]["annotations"]
    assert status["reason"] == "UnexpectedAdmissionError"
    assert "its schedulerName is volcano" in status["message"]
    until(lambda: HANDSHAKE in cluster.node_annotations(), 10)

    volcano.wait_for_cycle()
    volcano.submit(load_example_pod("pod-whole-chip.yaml", "retried"))
    check_pod(cluster, "retried", 1, CHIP_MIB)
