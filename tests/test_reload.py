"""Edits to the config files reach a running daemon."""

import signal

import pytest

from testbed.kubelet import AdmissionError
from testbed.process import until
from tests.helpers import HEALTHY


def test_symlink_swap_rename_and_write_in_place_take_effect(rig):
    mount, text = rig.folder / "mount", rig.config_file.read_text()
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
    daemon.wait_for_log("WARNING 48 device IDs are taken from the kubelet.* drain")
    daemon.wait_for_log(r"vDeviceCount = 2 \(.*node-config.yaml: nodes\[0\].vDeviceCount\)")

    rig.node_config_file.write_text("nodes: [{name: npu-node-a, filterDevices: {index: [3]}}]")
    until(lambda: rig.offer(3) == (set(), None, None) and len(rig.kubelet.devices) == 56)
    with pytest.raises(AdmissionError, match="which this node does not offer"):
        rig.run_pod("job", rig.ask(3))
    assert len(rig.kubelet.registrations) == 1


def test_broken_edit_is_reported_once_and_the_last_good_config_stays(rig):
    daemon, good = rig.start_plugin(), rig.config_file.read_text()
    for number, broken in enumerate(["vnpus: [", good.replace("chipName: 910B3", "chipName: other")], 1):
        rig.config_file.write_text(broken)
        daemon.popen.send_signal(signal.SIGHUP)
        until(lambda number=number: len(rig.api.events("ConfigRejected")) == number)
    until(lambda: rig.offer(0) == HEALTHY)

    rig.config_file.write_text(good.replace("Ascend910B3", "Ascend910B"))
    until(lambda: rig.kubelet.registrations[-1].resource_name == "huawei.com/Ascend910B" and rig.kubelet.devices)
    until(lambda: not any("Ascend910B3" in key for key in rig.api.node_annotations()))
    assert rig.run_pod("job", rig.ask(1)) == [{"ASCEND_VISIBLE_DEVICES": "1"}]
    assert len(rig.api.events("ConfigRejected")) == 2
    daemon.wait_for_log("32 device IDs are taken from the kubelet")
