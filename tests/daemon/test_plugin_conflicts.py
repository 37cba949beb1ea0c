"""No chip is offered while a plugin or a pod of another mode, or with another resource name, may be using it."""

import socket

import pytest

from testbed.standins.driver import PRESETS
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from testbed.standins.rig import fetch
from testbed.standins.scheduler import Ask
from tests.allocation import whole
from tests.checking import check, status_of
from tests.helpers import HEALTHY, listening, stays

CLOUD_NAME = "huawei.com/ascend-1980"


@pytest.mark.parametrize("name", ["Ascend910B3.sock", "ascend-1980.sock", "Ascend-0123abcd-my-npus.sock"])
def test_no_chip_is_offered_beside_a_plugin_with_another_resource_name(rig, name):
    rig.set_constants(ABSENCE_SECONDS=0.5)
    with listening(rig.kubelet.directory / name), listening(rig.kubelet.directory / "nvidia-gpu.sock"):
        rig.launch_plugin("--standalone", f"--metrics_address={rig.metrics_address}")
        assert name in until(lambda: rig.events("PluginConflict"))[0]
        status, reason = fetch(f"http://{rig.metrics_address}/readyz")
        assert (status, "remove" in reason, rig.kubelet.registrations) == (503, True, [])
        check(rig.launch_plugin("--standalone", "--check"), 1, f"fail kubelet: .*{name}")
    with listening(rig.kubelet.directory / "nvidia-gpu-shared.sock"):
        until(lambda: status_of(rig, "/readyz") == 200)


def test_chips_are_withdrawn_when_such_a_plugin_comes_later(rig):
    rig.set_constants(ABSENCE_SECONDS=0.5)
    rig.start_plugin()
    with listening(rig.kubelet.directory / "Ascend910.sock"):
        until(lambda: not rig.kubelet.devices)
        until(lambda: rig.list_plugin_sockets() == ["Ascend910.sock"])  # the stream ends first
    until(lambda: rig.offer(0) == HEALTHY)


@pytest.mark.parametrize(
    ("preset", "first", "second"),
    [("910B", [], ["--standalone"]), ("310P Duo", [], ["--standalone"]), ("310P Duo", ["--standalone"], [])],
    ids=["other-name", "same-name", "to-a-scheduler"],
)
def test_other_mode_waits_until_the_old_plugin_and_its_pods_are_gone(make_rig, preset, first, second):
    rig = make_rig(PRESETS[preset])
    rig.set_constants(ABSENCE_SECONDS=0.2)
    old = rig.start_plugin(*first)
    rig.run_pod("job", rig.ask(2))
    new = rig.launch_plugin(*second)
    new.wait_for_log("offering no chips: .*remove")
    old.stop()
    new.wait_for_log("offering no chips: .*pod")
    assert stays(lambda: len(rig.kubelet.registrations) == 1, 1.5)
    rig.delete_pod("job")
    rig.wait_for_registration(2)


def test_plugin_does_not_return_from_standing_by_while_a_pod_of_the_other_mode_runs(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.set_constants(ABSENCE_SECONDS=0.2)
    ours = rig.start_plugin("--standalone")
    pod = rig.assign("job", rig.ask(2))
    with listening(rig.directory / "other"):
        (rig.directory / "other").rename(rig.kubelet.directory / "Ascend310P.sock")
        ours.wait_for_log("standing by")
        rig.kubelet.record(pod, "c0", [f"{rig.driver.uuid(2)}-0"])
        rig.kubelet.start_containers(pod)
    ours.wait_for_log("offering no chips: .*pod")
    until(lambda: not rig.kubelet.devices)


def test_pod_on_a_pre_made_vnpu_or_a_gpu_keeps_no_chip_from_being_offered(rig):
    for name, resource in (("vnpu", "huawei.com/Ascend910-5c.1cpu.16g"), ("gpu", "nvidia.com/gpu")):
        pod = rig.api.create_pod({"metadata": {"name": name, "namespace": "default"}, "spec": {"containers": []}})
        rig.kubelet.record(pod, "c0", ["device-0"], resource=resource)
        (rig.kubelet.cgroups / f"pod{pod['metadata']['uid']}/sandbox").mkdir(parents=True)
    rig.start_plugin("--standalone")
    assert len(rig.kubelet.healthy()) == 8


def test_pod_of_the_other_mode_that_shows_up_later_does_not_take_a_serving_plugin_off_the_node(rig):
    rig.start_plugin()
    job = rig.assign("job", rig.ask(0), lock=False)
    rig.kubelet.record(job, "c0", ["Ascend910-0"], resource="huawei.com/Ascend910")
    rig.kubelet.make_sandbox(job)
    rig.restart_kubelet()
    assert stays(lambda: len(rig.kubelet.healthy()) == 32 and not rig.events("PluginConflict"), 1)


def test_pod_that_holds_a_chip_under_a_name_of_any_domain_keeps_it_from_being_offered_again(rig):
    rig.start_plugin("--standalone", "--resource_name=example.com/chip")
    pod = rig.make_pod("job", Ask(["any"]))
    pod["spec"]["containers"][0]["resources"] = {"limits": {"example.com/chip": "1"}}
    rig.admit(rig.bind(pod))
    rig.plugin.stop()
    rig.launch_plugin("--standalone").wait_for_log("offering no chips: .*example.com/chip")
    assert len(rig.kubelet.registrations) == 1


@pytest.mark.parametrize("names", [("", CLOUD_NAME), (CLOUD_NAME, "")], ids=["cloud's second", "cloud's first"])
def test_no_chip_is_offered_under_two_names(rig, names):
    first, second = ([f"--resource_name={name}"] * bool(name) for name in names)
    rig.start_plugin("--standalone", *first)
    rig.launch_plugin("--standalone", *second)
    until(lambda: rig.events("PluginConflict"))
    assert len(rig.kubelet.registrations) == 1


def test_plugin_that_listens_only_a_while_after_it_made_its_socket_is_noticed(rig):
    """inotify tells of the bind, when a connection is still refused, and nothing tells of the listen."""
    rig.start_plugin()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(rig.kubelet.directory / "Ascend910.sock"))
        assert stays(lambda: rig.kubelet.devices, 0.5)
        other.listen()
        until(lambda: not rig.kubelet.devices, 15)


def test_standalone_mode_gives_away_no_chip_of_a_schedulers_pod_that_has_no_process_yet(rig):
    rig.start_plugin()
    old = rig.assign("old", rig.ask(3))
    rig.kubelet.admit(old)
    (rig.kubelet.cgroups / f"pod{old['metadata']['uid']}").mkdir()  # it waits for a volume
    rig.plugin.stop()
    rig.start_plugin("--standalone")
    with pytest.raises(AdmissionError, match=old["metadata"]["uid"]):
        rig.kubelet.allocate(["Ascend910-3"])
    assert dict(rig.kubelet.allocate(["Ascend910-4"]).envs) == whole(4)
    rig.kubelet.remove_pod(old)  # the checkpoint keeps its entry
    assert dict(rig.kubelet.allocate(["Ascend910-3"]).envs) == whole(3)
