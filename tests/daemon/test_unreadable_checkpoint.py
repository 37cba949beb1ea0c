"""The checkpoint is no public API. Whatever it holds, the plugin lives, and says what it cannot read."""

import json
import os

import pytest

from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from tests.allocation import whole
from tests.gates import allocate_unrecorded, is_left_alone, is_open, review_quickly, stays_shut
from tests.helpers import BOTH_MODES
from tests.restarts import keeps_running

MIB = 1 << 20
GPU_ENTRY = {"PodUID": "gpu-pod", "ContainerName": "main", "ResourceName": "nvidia.com/gpu", "AllocResp": ""}
NPU_ENTRY = {**GPU_ENTRY, "ResourceName": "huawei.com/Ascend910B3", "DeviceIDs": {"-1": ["some-id"]}}
UNREADABLE = {
    "cut short": b'{"Data": {"Pod',
    "deep nesting": b"[" * 200_000,
    "not text": b"\xff\xfe\x00\x80",
    "a list": b"[]",
    "entries that are no list": b'{"Data": {"PodDeviceEntries": 7}}',
}


@pytest.fixture
def rig(rig):
    review_quickly(rig, TICK_SECONDS=0.1)
    return rig


def stop_writing(rig, monkeypatch):
    """Or the plugin's next device list would repair the file. Returns its path."""
    monkeypatch.setattr(rig.kubelet.checkpoint, "write", lambda: None)
    return rig.kubelet.checkpoint.path


def write_again(rig, monkeypatch):
    monkeypatch.undo()
    rig.kubelet.checkpoint.write()


@pytest.mark.parametrize("content", UNREADABLE)
def test_unreadable_checkpoint_refuses_new_pods_and_fails_none_until_it_is_written_again(rig, monkeypatch, content):
    plugin = rig.start_with_metrics()
    rig.run_pod("running", rig.ask(0))
    stop_writing(rig, monkeypatch).write_bytes(UNREADABLE[content])
    with pytest.raises(AdmissionError, match="checkpoint"):
        rig.admit(rig.assign("refused", rig.ask(1), lock=False))
    assert is_left_alone(rig, "running")
    assert rig.scrape("ascend_device_plugin_build_info") == [1]
    write_again(rig, monkeypatch)
    assert rig.run_pod("next", rig.ask(1)) == [whole(1)]
    assert plugin.stop() == 0


@BOTH_MODES
def test_plugin_that_starts_beside_an_unreadable_checkpoint_lives(rig, monkeypatch, mode):
    stop_writing(rig, monkeypatch).write_bytes(UNREADABLE["deep nesting"])
    plugin = rig.launch_plugin(*mode)
    plugin.wait_for_log("checkpoint")
    assert keeps_running(plugin, 0.5)
    write_again(rig, monkeypatch)
    rig.wait_for_registration(1)


def test_gate_stays_shut_until_the_checkpoint_can_be_read(rig, monkeypatch):
    rig.start_plugin()
    pod = rig.assign("job", rig.ask(1))
    ids, reply, gate = allocate_unrecorded(rig, pod)
    stop_writing(rig, monkeypatch).write_bytes(UNREADABLE["cut short"])
    rig.kubelet.record(pod, "c0", ids, reply)
    assert stays_shut(gate)
    write_again(rig, monkeypatch)
    until(lambda: is_open(gate))


@pytest.mark.parametrize(
    "ids", [{}, {"DeviceIDs": None}, {"DeviceIDs": {}}, {"DeviceIDs": {"0": None}}], ids=json.dumps
)
def test_another_vendors_entry_without_device_ids_harms_nothing(rig, ids):
    rig.kubelet.checkpoint.odd_entries.append({**GPU_ENTRY, **ids})
    rig.kubelet.checkpoint.write()
    rig.kubelet.make_sandbox({"metadata": {"uid": "0123456789abcdef0123456789abcdef"}})
    rig.start_with_metrics()
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]
    until(lambda: rig.scrape("hami_vgpu_memory_limit_bytes", pod="job"))


@pytest.mark.parametrize(
    "entry",
    [{**NPU_ENTRY, "AllocResp": "not base64!"}, {**NPU_ENTRY, "AllocResp": "/////w=="}, {**NPU_ENTRY, "PodUID": []}, 7],
    ids=["no base64", "no reply", "no UID", "no object"],
)
def test_entry_that_does_not_decode_is_passed_over_or_blamed_on_the_checkpoint(rig, entry):
    plugin = rig.start_with_metrics()
    rig.kubelet.checkpoint.odd_entries.append(entry)
    rig.kubelet.checkpoint.write()
    try:
        outcome = rig.run_pod("job", rig.ask(1), lock=False)
    except AdmissionError as error:
        outcome = str(error)
    assert outcome == [whole(1)] or "checkpoint" in outcome
    assert rig.scrape("ascend_device_plugin_build_info") == [1]
    assert keeps_running(plugin, 0.5)
    rig.kubelet.checkpoint.odd_entries.clear()
    rig.kubelet.checkpoint.write()
    assert rig.run_pod("next", rig.ask(2)) == [whole(2)]


def test_checkpoint_is_read_up_to_the_limit(rig, monkeypatch):
    review_quickly(rig, MAX_CHECKPOINT_BYTES=MIB)
    rig.start_plugin()
    path = stop_writing(rig, monkeypatch)
    content = path.read_text()
    rig.kubelet.add_pod(rig.assign("job", rig.ask(1)))
    path.write_text(content.ljust(MIB))
    assert dict(rig.kubelet.allocate(rig.kubelet.healthy()[:1]).envs) == whole(1)
    path.write_text(content.ljust(MIB + 1))
    with pytest.raises(AdmissionError, match="checkpoint"):
        rig.kubelet.allocate(rig.kubelet.healthy()[:1])


def test_huge_checkpoint_is_not_read_into_memory(rig, monkeypatch):
    plugin = rig.start_plugin()
    before = plugin.footprint()["peak_mib"]
    os.truncate(stop_writing(rig, monkeypatch), 400 * MIB)
    with pytest.raises(AdmissionError, match="checkpoint"):
        rig.admit(rig.assign("job", rig.ask(1)))
    assert plugin.footprint()["peak_mib"] < before + 150  # a few threads may each read up to the limit of 32 MiB
