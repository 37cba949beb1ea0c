"""Pods get their slices under a real kubelet and containerd."""

import os
import random
import shutil
import stat
from pathlib import Path

from testbed.cluster import PODS_PATH
from testbed.driver import PRESETS
from testbed.process import until
from testbed.rig import fetch, parse_register
from testbed.scheduler import LOCK
from tests.e2e.conftest import GO_MANIFEST, serve
from tests.helpers import stays

SMALL, LARGE = "vir05_1c_16g", "vir10_3c_32g"


def test_three_containers_under_the_go_plugins_rights(cluster):
    cluster.kubectl("apply", "-f", GO_MANIFEST)
    cluster.driver.plug_in(PRESETS["310P Duo"])
    plugin, ask = cluster.launch_plugin(), cluster.driver.ask
    until(lambda: cluster.allocatable("Ascend310P") == 28)
    entries = until(lambda: parse_register(cluster.node_annotations()))
    expected = [(cluster.driver.uuid(physical_id), n, 7, 21527) for n, physical_id in enumerate((2, 3, 6, 7))]
    assert [(e["id"], e["index"], e["count"], e["devmem"]) for e in entries] == expected
    assert cluster.node_annotations()["hami.io/node-handshake-Ascend310P"].startswith("Reported_")

    cluster.assign("job", ask(6, template="vir01"), ask(6, template="vir04"), ask(3))
    assert [cluster.read_env("job", f"c{n}") for n in range(3)] == [
        {"ASCEND_VISIBLE_DEVICES": "6", "ASCEND_VNPU_SPECS": "vir01"},
        {"ASCEND_VISIBLE_DEVICES": "6", "ASCEND_VNPU_SPECS": "vir04"},
        {"ASCEND_VISIBLE_DEVICES": "3"},
    ]
    assert LOCK not in cluster.node_annotations()
    assert cluster.pod("job")["metadata"]["annotations"]["hami.io/bind-phase"] == "success"
    assert "WARNING" not in plugin.log()


def test_init_container_sidecar_and_plain_container(cluster):
    serve(cluster)
    ask = cluster.driver.ask
    pod = cluster.make_pod("job", ask(0, 1, init=True), ask(2, init=True), ask(), ask(3, template=SMALL), ask(4, 5))
    pod["spec"]["initContainers"][1] |= {"restartPolicy": "Always", "command": ["sh", "-c", "env; sleep 9999"]}
    cluster.api("POST", PODS_PATH, pod)
    visible = [cluster.read_env("job", f"c{n}").get("ASCEND_VISIBLE_DEVICES") for n in range(5)]
    assert visible == ["0,1", "2", None, "3", "4,5"]


def test_sixteen_booked_and_four_stray_pods_at_once(cluster):
    serve(cluster)
    asks = [cluster.driver.ask(n // 2, template=[SMALL, LARGE][n % 2]) for n in range(16)]
    pods = [cluster.make_pod(f"pod-{n}", ask) for n, ask in enumerate(asks)]
    pods += [cluster.make_pod(f"stray-{n}", asks[0], assigned=False) for n in range(4)]
    random.Random(1).shuffle(pods)
    for pod in pods:
        cluster.api("POST", PODS_PATH, pod)
    for n, ask in enumerate(asks):
        assert cluster.read_env(f"pod-{n}") == {
            "ASCEND_VISIBLE_DEVICES": str(n // 2),
            "ASCEND_VNPU_SPECS": ask.template,
        }
        assert cluster.list_device_ids()[f"pod-{n}"][0].startswith(ask.uuids[0])
    for n in range(4):
        status = cluster.wait_for_pod(f"stray-{n}")
        assert (status["phase"], status["reason"]) == ("Failed", "UnexpectedAdmissionError")
        assert f"pod default/stray-{n} asks for 1" in status["message"]
        assert "skipped the scheduler" in status["message"]


def test_without_the_ascend_runtime_a_pod_sees_only_its_own_chips_node(cluster):
    for name in ["davinci_manager", "hisi_hdc", *(f"davinci{n}" for n in range(8))]:
        os.mknod(f"/dev/{name}", stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)
    serve(cluster, "--pass_device_specs")
    cluster.assign("whole", cluster.driver.ask(5))
    assert cluster.read_env("whole") == {"ASCEND_VISIBLE_DEVICES": "5"}
    script = "ls /dev | grep -e davinci -e hisi; cd /usr/local/Ascend/driver/lib64/driver; ls; touch x 2>&1 || true"
    seen = cluster.kubectl("exec", "whole", "--", "sh", "-c", script).splitlines()
    assert seen == ["davinci5", "davinci_manager", "hisi_hdc", "libdcmi.so", "touch: x: Read-only file system"]
    cluster.assign("sliced", cluster.driver.ask(1, template=SMALL))
    assert "only Ascend Docker Runtime can create" in cluster.wait_for_pod("sliced")["message"]


def test_soft_slices_have_their_own_quotas_mounts_and_metrics(cluster, tmp_path):
    shutil.copy("/usr/local/Ascend/driver/lib64/common/libc_sec.so", tmp_path / "libvnpu.so")
    (tmp_path / "nodes.yaml").write_text("nodes: [{name: npu-node-a, hami-vnpu-core: true}]")
    flags = [f"--node_config_file={tmp_path}/nodes.yaml", "--check_idle_vnpu_interval=1"]
    serve(cluster, *flags, HAMI_VNPU_ASSETS_PATH=str(tmp_path))
    cluster.assign("soft", *(cluster.driver.ask(2, quota_mib=mib, cores=40) for mib in (1000, 2000)))
    assert [cluster.read_env("soft", name)["NPU_MEM_QUOTA"] for name in ("c0", "c1")] == ["1000", "2000"]
    script = "cat /etc/ld.so.preload; ls /hami-vnpu-core/*.so; touch $NPU_GLOBAL_SHM_PATH; "
    script += "head -c 6200 /dev/zero > $NPU_LOCAL_SHM_PATH"
    assert cluster.kubectl("exec", "soft", "-c", "c1", "--", "sh", "-c", script) == "/hami-vnpu-core/libvnpu.so\n" * 2
    assert os.listdir("/usr/local/hami-shared-region") == ["2_global_registry"]
    series = 'hami_vgpu_memory_used_bytes{namespace="default",pod="soft",container="c1"'
    until(lambda: series in fetch("http://127.0.0.1:9395/metrics")[1])
    cluster.delete_pods()
    until(lambda: not list(Path("/usr/local/hami-vnpu-core/containers").iterdir()))


def test_idle_pod_keeps_its_vnpu_and_one_without_an_image_does_not(cluster):
    serve(cluster, "--check_idle_vnpu_interval=1")
    cluster.assign("idle", cluster.driver.ask(0, template=SMALL))
    stuck = cluster.make_pod("stuck", cluster.driver.ask(1, template=SMALL))
    stuck["spec"]["containers"][0]["image"] = "localhost/missing:test"
    cluster.api("POST", PODS_PATH, stuck)
    cluster.wait_for_pod("idle")
    owned, leaked = (cluster.driver.create_vnpu(n, SMALL) for n in (0, 1))
    until(lambda: f"destroyed leaked vNPU {leaked}" in cluster.kubectl("describe", "node"), every=0.5)
    assert stays(lambda: cluster.driver.vnpus() == {owned}, 3)
    cluster.delete_pods()
    until(lambda: not cluster.driver.vnpus())
