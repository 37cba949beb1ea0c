"""Pods get their slices under a real kubelet and containerd."""

import os
from pathlib import Path

import pytest

from testbed.cluster.cluster import METRICS_URL
from testbed.standins.driver import PRESETS
from testbed.standins.process import until
from testbed.standins.rig import fetch
from tests.e2e.conftest import GO_MANIFEST, SMALL, WORD, assert_right, start_soft_slicing_plugin


@pytest.mark.docker
def test_three_containers_under_the_go_plugins_permissions(cluster):
    cluster.kubectl("delete", "clusterrolebinding", "hami-ascend-events")
    cluster.apply_manifest(GO_MANIFEST)
    cluster.driver.plug_in(PRESETS["310P Duo"])
    plugin = cluster.start_plugin()
    assert cluster.allocatable("Ascend310P") == 28
    entries = cluster.report()
    expected = [(cluster.driver.uuid(physical_id), n, 7, 21527) for n, physical_id in enumerate((2, 3, 6, 7))]
    assert [(e["id"], e["index"], e["count"], e["devmem"]) for e in entries] == expected
    assert cluster.node_annotations()["hami.io/node-handshake-Ascend310P"].startswith("Reported_")

    ask = cluster.ask
    cluster.assign("job", ask(6, template="vir01"), ask(6, template="vir04"), ask(3))
    assert [cluster.read_env("job", f"c{n}") for n in range(3)] == [
        {"ASCEND_VISIBLE_DEVICES": "6", "ASCEND_VNPU_SPECS": "vir01"},
        {"ASCEND_VISIBLE_DEVICES": "6", "ASCEND_VNPU_SPECS": "vir04"},
        {"ASCEND_VISIBLE_DEVICES": "3"},
    ]
    until(lambda: not cluster.lock())
    assert cluster.pod("job")["metadata"]["annotations"]["hami.io/bind-phase"] == "success"
    assert "WARNING" not in plugin.log()


def test_init_container_sidecar_and_plain_container(cluster):
    cluster.start_plugin()
    ask = cluster.ask
    pod = cluster.make_pod("job", ask(0, 1, init=True), ask(2, init=True), ask(), ask(3, template=SMALL), ask(4, 5))
    pod["spec"]["initContainers"][1] |= {"restartPolicy": "Always", "command": ["sh", "-c", "env; sleep 9999"]}
    cluster.create_pod(pod)
    visible = [cluster.read_env("job", f"c{n}").get("ASCEND_VISIBLE_DEVICES") for n in range(5)]
    assert visible == ["0,1", "2", None, "3", "4,5"]


def test_limit_of_two_is_read_as_two_however_it_is_spelled(cluster):
    cluster.start_plugin()
    for number, limit in enumerate(["+2", "2.", "2e0", "2000m"]):
        ask = cluster.ask(2 * number, 2 * number + 1)
        pod = cluster.make_pod(f"job-{number}", ask)
        pod["spec"]["containers"][0]["resources"]["limits"] = {f"huawei.com/{WORD}": limit}
        cluster.create_pod(pod)
        assert_right(cluster, f"job-{number}", ask)


@pytest.mark.docker
def test_without_the_ascend_runtime_a_pod_sees_only_its_own_chips_node(cluster, device_nodes):
    cluster.start_plugin("--pass_device_specs")
    cluster.assign("whole", cluster.ask(5))
    assert cluster.read_env("whole") == {"ASCEND_VISIBLE_DEVICES": "5"}
    script = "ls /dev | grep -e davinci -e hisi; cd /usr/local/Ascend/driver/lib64/driver; ls; touch x 2>&1 || true"
    seen = cluster.kubectl("exec", "whole", "--", "sh", "-c", script).splitlines()
    assert seen == ["davinci5", "davinci_manager", "hisi_hdc", "libdcmi.so", "touch: x: Read-only file system"]
    cluster.assign("sliced", cluster.ask(1, template=SMALL))
    assert "only Ascend Docker Runtime can create" in cluster.wait_for_pod("sliced")["message"]


def test_soft_slices_have_their_own_quotas_mounts_and_metrics(cluster, tmp_path):
    start_soft_slicing_plugin(cluster, tmp_path)
    cluster.assign("soft", *(cluster.ask(2, quota_mib=mib, cores=40) for mib in (1000, 2000)))
    assert [cluster.read_env("soft", name)["NPU_MEM_QUOTA"] for name in ("c0", "c1")] == ["1000", "2000"]
    script = "cat /etc/ld.so.preload; ls /hami-vnpu-core/*.so; touch $NPU_GLOBAL_SHM_PATH; "
    script += "head -c 6200 /dev/zero > $NPU_LOCAL_SHM_PATH"
    assert cluster.kubectl("exec", "soft", "-c", "c1", "--", "sh", "-c", script) == "/hami-vnpu-core/libvnpu.so\n" * 2
    assert os.listdir("/usr/local/hami-shared-region") == ["2_global_registry"]
    series = 'hami_vgpu_memory_used_bytes{namespace="default",pod="soft",container="c1"'
    until(lambda: series in fetch(METRICS_URL)[1])
    cluster.delete_pods()
    until(lambda: not list(Path("/usr/local/hami-vnpu-core/containers").iterdir()))
