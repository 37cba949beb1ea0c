import uuid

import pytest

import deviceplugin_pb2 as pb
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from tests.allocation import SMALL, SOFT_HOME, whole
from tests.daemon.test_gates import create_plugin_pod, run_in_a_pod
from tests.gates import STAMP, allocate_unrecorded, expect_held_back, is_left_alone, is_open, review_quickly
from tests.helpers import stays
from tests.vnpus import EVERY_SECOND, QUICK_LISTINGS, outlast_a_leak, wait_for_listings


# -> test_plugin_conflicts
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


# -> test_gates
def test_plugins_pod_that_mounts_its_own_hosts_file_is_found_by_its_termination_log(rig):
    uid = run_in_a_pod(rig)
    mount = f"812 790 8:1 /var/lib/kubelet/pods/{uid}/containers/device-plugin/1a2b /dev/termination-log rw - ext4 x rw"
    (rig.directory / "mountinfo").write_text(f"{mount}\n")
    create_plugin_pod(rig, uid, rig.kubelet.directory, {"hostPath": {"path": "/opt/rke/device-plugins"}})
    rig.start_plugin()
    (reply,) = rig.kubelet.admit(rig.assign("job", rig.ask(1))).values()
    assert reply.mounts[0].host_path.startswith("/opt/rke/device-plugins/")


# -> test_gates
def test_plugin_in_a_pod_that_it_cannot_identify_guesses_no_path(rig):
    uid = run_in_a_pod(rig)
    (rig.directory / "mountinfo").write_text("812 790 8:1 /etc/hosts /etc/hosts rw - ext4 /dev/sda1 rw\n")
    create_plugin_pod(rig, uid, rig.kubelet.directory, {"hostPath": {"path": "/opt/rke/device-plugins"}})
    rig.start_plugin()
    with pytest.raises(AdmissionError, match="hostPath"):
        rig.kubelet.admit(rig.assign("job", rig.ask(1)))


# -> test_gates
def test_plugin_that_cannot_tell_the_hosts_path_does_not_take_over(rig):
    rig.start_plugin()
    run_in_a_pod(rig)
    rig.launch_plugin().wait_for_log("another plugin serves .*hostPath")
    assert len(rig.kubelet.registrations) == 1
    assert rig.run_pod("job", rig.ask(1)) == [whole(1)]


# -> test_gates
def test_running_pod_is_not_failed_for_the_message_of_an_init_container_that_succeeded(rig):
    review_quickly(rig)
    rig.start_plugin().stop()
    pod = rig.assign("job", rig.ask(1, init=True), rig.ask(), lock=False)
    rig.kubelet.make_sandbox(pod)
    rig.kubelet.record(pod, "c0", ["x-0"], pb.ContainerAllocateResponse(annotations={STAMP: "nobody"}))
    done = {"name": "c0", "state": {"terminated": {"exitCode": 0, "message": "model converted"}}}
    running = {"name": "c1", "state": {"running": {}}}
    rig.set_status(pod, phase="Running", initContainerStatuses=[done], containerStatuses=[running])
    rig.start_plugin()
    assert is_left_alone(rig, "job")


# -> test_gates
def test_plugin_that_exits_waits_for_the_kubelet_to_record_its_last_reply(rig):
    rig.set_constants(BRIEF_SECONDS=600)
    daemon = rig.start_plugin()
    pod = rig.assign("job", rig.ask(1))
    ids, reply, gate = allocate_unrecorded(rig, pod)
    daemon.popen.terminate()
    until(lambda: not rig.list_plugin_sockets())
    assert stays(lambda: daemon.popen.poll() is None, 0.5)
    rig.kubelet.record(pod, "c0", ids, reply)
    assert daemon.wait() == 0
    assert (is_open(gate), rig.lock()) == (True, None)


# -> test_chip_in_use
def test_waiting_pod_is_no_holder_in_the_metrics_and_costs_no_request_once_it_is_deleted(rig):
    review_quickly(rig)
    rig.start_with_metrics()
    rig.run_pod("holder", rig.ask(1))
    pod = rig.assign("newcomer", rig.ask(1))
    rig.kubelet.admit(pod)
    expect_held_back(rig, pod)
    limit = "hami_vgpu_memory_limit_bytes"
    assert [len(rig.scrape(limit, pod=name)) for name in ("holder", "newcomer")] == [1, 0]
    rig.delete_pod("newcomer")

    def is_quiet():
        rig.api.requests.clear()
        return stays(lambda: not rig.api.requests, 0.5)

    until(is_quiet)


# -> test_chip_in_use
def test_static_pod_that_an_earlier_plugin_served_keeps_its_chip(rig):
    review_quickly(rig)
    rig.start_plugin()
    static = rig.make_pod("static", rig.ask(1))
    static["metadata"]["uid"] = uuid.uuid4().hex
    rig.kubelet.make_sandbox(static)
    rig.kubelet.record(static, "c0", [f"{rig.driver.uuid(1)}-0"], pb.ContainerAllocateResponse(envs=whole(1)))
    pod = rig.assign("newcomer", rig.ask(1))
    rig.kubelet.admit(pod)
    expect_held_back(rig, pod)
    rig.kubelet.stop_containers(static)
    until(lambda: is_open(rig.kubelet.find_gate(pod)))


# -> test_vnpu_ownership
def test_vnpu_that_was_first_seen_without_the_cgroups_does_not_become_ours_by_an_ended_pods_reply(rig):
    rig.set_constants(**QUICK_LISTINGS)
    rig.start_plugin(EVERY_SECOND)
    rig.run_pod("job", rig.ask(0, template=SMALL))
    rig.finish_pod("job")
    hidden = (rig.host / "sys/fs/cgroup").rename(rig.directory / "hidden")
    wait_for_listings(rig)
    vnpu = rig.driver.create_vnpu(0, SMALL)
    wait_for_listings(rig)
    hidden.rename(rig.host / "sys/fs/cgroup")
    assert outlast_a_leak(rig, {vnpu})


# -> test_vnpu_ownership
def test_leak_of_a_pod_that_starts_and_ends_between_two_listings_is_ours(rig):
    rig.set_constants(**QUICK_LISTINGS)
    rig.start_plugin(EVERY_SECOND)
    pod = rig.assign("job", rig.ask(0, template=SMALL))
    (rig.kubelet.cgroups / f"pod{pod['metadata']['uid']}").mkdir()  # the kubelet makes it before the sandbox
    rig.kubelet.admit(pod)
    wait_for_listings(rig)
    rig.plugin.stop()
    vnpu = rig.driver.create_vnpu(0, SMALL)
    rig.finish_pod("job")
    rig.start_plugin(EVERY_SECOND)
    until(lambda: vnpu not in rig.driver.vnpus())
    assert rig.events("UnknownVNPU") == []


# -> test_vnpu_ownership
def test_vnpu_whose_template_cannot_be_read_withholds_only_a_chip_that_no_pod_has_sliced(rig):
    rig.set_constants(**QUICK_LISTINGS)
    rig.start_with_metrics(EVERY_SECOND)
    rig.run_pod("job", rig.ask(1, template=SMALL))
    for physical_id in (1, 2):
        rig.driver.create_vnpu(physical_id, "unknown")
    wait_for_listings(rig)
    until(lambda: rig.offer(2)[2] == 0)
    assert rig.offer(1)[2] == 4
    assert [rig.scrape("ascend_device_plugin_chip_withheld", id=n, reason="has_vnpu") for n in (1, 2)] == [[], [1]]


# -> test_soft_slice_limits
def test_container_that_is_not_root_can_read_the_library(rig):
    rig.enable_soft_slicing()
    library = rig.host / SOFT_HOME / "libvnpu.so"
    library.parent.mkdir(0o700, parents=True)
    library.write_bytes((rig.assets / "libvnpu.so").read_bytes())
    library.chmod(0o640)
    rig.start_plugin()
    assert (library.stat().st_mode & 0o004, library.parent.stat().st_mode & 0o001) == (0o004, 0o001)


OWN = "nodes:\n- name: npu-node-a\n"


# -> config
@pytest.mark.parametrize(
    "text",
    [
        "",
        f"nodes: []\n---\n{OWN}  filterDevices: {{index: [7]}}\n",
        "nodes:\n- name: npu-node-b, npu-node-a\n  filterDevices: {index: [7]}\n",
        f"{OWN}  filterDevices: {{cards: [7]}}\n",
        f"{OWN}  excludeDevices: {{index: [7]}}\n",
        f"base: &base {{filterDevice: {{index: [7]}}}}\n{OWN}  <<: *base\n",
    ],
    ids=["emptied", "second-document", "two-names", "unknown-filter", "filter-under-another-key", "merged-slip"],
)
def test_edit_that_would_lose_the_filter_in_another_way_is_rejected(rig, text):
    rig.set_constants(TICK_SECONDS=0.1)
    rig.configure_node(filterDevices={"index": [7]})
    rig.start_plugin()
    rig.node_config_file.write_text(text)
    until(lambda: rig.events("ConfigRejected"))
    assert len(rig.kubelet.healthy()) == 28


# -> config
def test_key_of_a_newer_hami_that_resembles_one_of_ours_is_no_error(rig):
    rig.configure_node(deviceMemoryScaling=2, hamiVnpuPolicy="x", enpuMode="y", filterDevices={"index": [7]})
    rig.start_plugin()
    assert len(rig.kubelet.healthy()) == 28


# -> test_credentials
def test_kubeconfig_variable_that_holds_the_files_content_is_not_logged(rig):
    rig.environment["KUBECONFIG"] = rig.kubeconfig.read_text()
    process = rig.launch_plugin()
    assert process.wait() == 1
    assert rig.api.token not in process.log()
