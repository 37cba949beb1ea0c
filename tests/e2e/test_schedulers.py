"""Pods placed by HAMi's and Volcano's real schedulers get what those assigned.

Set HAMI_SCHEDULER or VOLCANO_SCHEDULER to the absolute path of that scheduler's program.
"""

import os
import shutil
import sys
from collections import Counter

import pytest

from testbed.driver import PROJECT
from testbed.live_schedulers import Hami, Volcano, load_example_pod
from testbed.process import until
from testbed.scheduler import LOCK
from tests.e2e.conftest import WORD

ASSIGNMENT = f"hami.io/{WORD}-devices-allocated"
HANDSHAKE = f"hami.io/node-handshake-{WORD}"
CHIP_MIB = 65536
TEMPLATES_BY_MIB = {16384: "vir05_1c_16g", 32768: "vir10_3c_32g"}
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
    """The physical ID and MiB of each chip that the scheduler gave to a pod's only container."""
    until(lambda: cluster.pod(name)["spec"].get("nodeName"), BINDING_SECONDS, every=0.2)
    physical_ids = {chip["uuid"]: physical_id for physical_id, chip in cluster.driver.chips.items()}
    entries = cluster.pod(name)["metadata"]["annotations"][ASSIGNMENT].rstrip(":;").split(":")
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
