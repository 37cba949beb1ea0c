"""The daemon takes over a node as each release left it. testbed/standins/stored.py made the records."""

import json

import pytest

from testbed.standins.process import until
from testbed.standins.stored import restore
from tests.allocation import LARGE, SMALL, SOFT_HOME, envs_of, format_usage, sliced
from tests.gates import is_failed_by_us, wait_for_bind_phase
from tests.helpers import DATA, HEALTHY
from tests.vnpus import EVERY_SECOND, QUICK_LISTINGS, set_idle, wait_until_destroyed

VERSIONS = sorted(path.parent.name for path in DATA.glob("*/replies.json"))
WITHOUT_MARKS = ("0.1.0", "0.2.0", "0.3.0")


def test_this_release_has_a_record(rig):
    process = rig.spawn("--version")
    process.wait()
    assert {*WITHOUT_MARKS, process.log().split()[-1]} <= set(VERSIONS)


@pytest.mark.parametrize("version", VERSIONS)
def test_pods_replies_and_files_of_a_release_live_on(rig, version):
    pods = restore(rig, DATA / version)
    owned = rig.driver.create_vnpu(0, SMALL, used=1)
    orphan = rig.driver.create_vnpu(5, LARGE, used=1)  # only a mark can show that a pod made it
    directory = rig.host / SOFT_HOME / "containers" / f"{pods['soft']['metadata']['uid']}_c0"
    (directory / "vnpu_local_shmem").write_bytes(format_usage(77))
    rig.enable_soft_slicing()
    rig.set_constants(**QUICK_LISTINGS)
    rig.start_with_metrics(EVERY_SECOND)

    assert envs_of(rig.admit(pods["half-served"])) == [sliced(3, LARGE)]
    wait_for_bind_phase(rig, "half-served", "success")
    until(lambda: not rig.lock())
    for name, mib in {"template": 16384, "soft": 4096, "whole": 65536}.items():
        rig.kubelet.start_containers(pods[name])
        assert rig.scrape("hami_vgpu_memory_limit_bytes", pod=name) == [mib << 20]
    assert rig.scrape("hami_vgpu_memory_used_bytes", pod="soft") == [77]
    assert (rig.driver.vnpus(), rig.offer(0)) == ({owned, orphan}, HEALTHY)

    set_idle(rig, orphan, LARGE)
    set_idle(rig, owned)
    rig.finish_pod("template")
    rig.finish_pod("soft")
    wait_until_destroyed(rig, owned)
    until(lambda: not directory.exists())
    if version in WITHOUT_MARKS:
        until(lambda: rig.events("UnknownVNPU"))
        assert rig.driver.vnpus() == {orphan}
    else:
        wait_until_destroyed(rig, orphan)
        assert not rig.events("UnknownVNPU")
    assert [name for name in pods if is_failed_by_us(rig, name)] == []
    labels = json.loads((DATA / version / "node.json").read_text())["labels"]
    assert labels.items() <= rig.api.node_labels().items()
