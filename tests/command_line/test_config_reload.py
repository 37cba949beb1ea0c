"""Edits to the config files reach a running daemon."""

import json
import signal
import time

import pytest

from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from tests.allocation import whole
from tests.helpers import HEALTHY


def test_symlink_swap_rename_and_write_in_place_take_effect(rig):
    mount = rig.directory / "mount"
    text = rig.config_file.read_text()
    for version, content in (("..v1", text), ("..v2", text.replace("memory: 16384", "memory: 8192"))):
        (mount / version).mkdir(parents=True)
        (mount / version / "device-config.yaml").write_text(content)
    (mount / "..data").symlink_to("..v1")
    (mount / "device-config.yaml").symlink_to("..data/device-config.yaml")
    rig.config_file = mount
    daemon = rig.start_plugin()

    (mount / "..new").symlink_to("..v2")
    (mount / "..new").rename(mount / "..data")
    until(lambda: rig.offer(0) == ({"Healthy"}, True, 8))
    assert "WARNING" not in daemon.log()

    rig.configure_node(vDeviceCount=2)
    until(lambda: rig.offer(0) == ({"Healthy"}, True, 2) and len(rig.kubelet.devices) == 16)
    daemon.wait_for_log(r"vDeviceCount = 2 \(.*node-config.yaml: nodes\[0\].vDeviceCount\)")

    rig.node_config_file.write_text("nodes: [{name: npu-node-a, filterDevices: {index: [3]}}]")
    until(lambda: rig.offer(3) == (set(), None, None) and len(rig.kubelet.devices) == 56)
    with pytest.raises(AdmissionError, match="is filtered"):
        rig.run_pod("job", rig.ask(3))
    assert len(rig.kubelet.registrations) == 1


def test_bad_edit_is_reported_once_and_the_last_good_config_stays(rig):
    daemon = rig.start_with_metrics()
    good = rig.config_file.read_text()
    edits = ["vnpus: [", good.replace("chipName: 910B3", "chipName: other"), "-" * 100_000, "vnpus: !<%ff> x"]
    edits += ["- " * 100_000, "vnpus: !!python/name:nothing.here"]
    for number, edit in enumerate(edits, 1):
        rig.config_file.write_text(edit)
        daemon.popen.send_signal(signal.SIGHUP)
        until(lambda number=number: daemon.log().count("the last good config stays") >= number)
    assert all(len(line) < 1000 for line in daemon.log().splitlines())
    until(lambda: rig.scrape("ascend_device_plugin_config_valid") == [0])
    events = until(lambda: rig.events("ConfigRejected"))
    assert all("config.yaml" in event for event in events)
    assert rig.offer(0) == HEALTHY
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]

    rig.config_file.write_text(good)
    until(lambda: rig.scrape("ascend_device_plugin_config_valid") == [1])


def test_renamed_model_is_registered_and_its_old_annotations_go(rig):
    daemon = rig.start_plugin()
    rig.config_file.write_text(rig.config_file.read_text().replace("Ascend910B3", "Ascend910B"))
    until(lambda: rig.kubelet.resource == "huawei.com/Ascend910B" and rig.kubelet.devices)
    until(lambda: not any("Ascend910B3" in key for key in rig.node_annotations()))
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]
    daemon.wait_for_log("WARNING pods that hold huawei.com/Ascend910B3 .* drain")


def test_file_that_is_still_being_written_is_not_read(rig):
    rig.configure_node(filterDevices={"index": [3]})
    daemon = rig.start_plugin()
    longest_pause = 0
    with rig.node_config_file.open("wb", buffering=0) as file:
        file.write(b"nodes:\n- name: npu-node-a\n")
        for _ in range(60):
            started = time.monotonic()
            time.sleep(0.05)
            file.write(b"# a slow copy\n")
            longest_pause = max(longest_pause, time.monotonic() - started)
        reloads = daemon.log().count("config reloaded")
        file.write(b"  filterDevices: {index: [3, 4]}\n")
    if longest_pause > 0.8:
        pytest.skip("this machine stalled for so long that the file looked finished")
    assert reloads == 0
    until(lambda: len(rig.kubelet.devices) == 24)


def test_bad_value_for_another_model_or_node_stops_nothing(rig):
    rig.config_file.write_text(rig.config_file.read_text().replace("21527", "21 GiB"))
    nodes = [{"name": "npu-node-b", "vDeviceCount": "many"}, {"name": "npu-node-a", "vDeviceCount": 2}]
    rig.node_config_file.write_text(json.dumps({"nodes": nodes}))
    rig.start_plugin()
    assert len(rig.kubelet.healthy()) == 16
