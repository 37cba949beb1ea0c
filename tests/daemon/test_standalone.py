"""--standalone: whole chips under Huawei's names, with no config file, scheduler or API server."""

import re

import pytest

from testbed.standins.driver import DRIVER_VERSION, PRESETS, make_chip
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from testbed.standins.scheduler import Ask
from tests.checking import check, find_row, list_findings, run_check, status_of
from tests.helpers import stays

VISIBLE = "ASCEND_VISIBLE_DEVICES"


def run_on_chips(rig, name, count):
    """Run a pod that asks for this many chips. Returns the IDs that it sees."""
    (env,) = rig.run_pod(name, Ask(["any"] * count))
    return sorted(map(int, env[VISIBLE].split(",")))


def list_offered(rig):
    return sorted(int(device.rpartition("-")[2]) for device in rig.kubelet.healthy())


@pytest.mark.parametrize(
    ("chips", "word"),
    [
        (PRESETS["910"], "Ascend910"),
        (PRESETS["910B"], "Ascend910"),
        (PRESETS["910C"], "Ascend910"),
        ([make_chip("910B2C", n, n) for n in (3, 4)], "Ascend910"),
        (PRESETS["310P Duo"], "Ascend310P"),
        (PRESETS["310B"], "Ascend310"),
        ([make_chip("310", n, 1, n) for n in range(4)], "Ascend310"),
        (PRESETS["950"], "npu"),
        ([make_chip("Ascend950PR", 0, 0)], "npu"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0]["name"],
)
def test_each_chip_is_one_device_under_huaweis_names(make_rig, chips, word):
    rig = make_rig(chips)
    plugin = rig.start_plugin("--standalone")
    assert rig.kubelet.resource == f"huawei.com/{word}"
    assert rig.kubelet.devices == {f"{word}-{physical_id}": "Healthy" for physical_id in rig.driver.chips}
    last = max(rig.driver.chips)
    expected = {VISIBLE: str(last)}
    if chips == PRESETS["310B"]:
        expected["ASCEND_ALLOW_LINK"] = "True"
    assert dict(rig.kubelet.allocate([f"{word}-{last}"]).envs) == expected
    assert "WARNING" not in plugin.log()


def test_950_has_physical_ids_for_the_kubelet_and_logic_ids_for_the_runtime(make_rig):
    rig = make_rig(PRESETS["950"][4:])
    rig.start_plugin("--standalone")
    assert dict(rig.kubelet.allocate(["npu-5", "npu-7"]).envs) == {VISIBLE: "1,3"}
    assert rig.kubelet.topology["npu-5"] == [1]


def test_chip_of_no_known_family_is_named(make_rig):
    rig = make_rig([make_chip("610", 0, 0)])
    rig.launch_plugin("--standalone").wait_for_log("ERROR .*610")
    assert rig.kubelet.registrations == []


def test_devices_have_their_numa_node_where_it_is_known(rig):
    rig.driver.set(1, numa=-1)
    rig.driver.set(2, fail_pcie=-8255)
    rig.driver.set(3, numa="")
    rig.driver.set(5, pcie="000a:c1:1f.7", numa=12)
    rig.start_plugin("--standalone")
    assert [rig.kubelet.topology[f"Ascend910-{n}"] for n in range(6)] == [[0], [], [], [], [1], [12]]


def test_allocate_needs_no_api_request_and_no_list_of_pods(rig):
    rig.start_plugin("--standalone")
    until(lambda: "huawei.com/npu.chip.memory" in rig.api.node_labels())  # the last label to come
    requests = len(rig.api.requests)
    assert len(run_on_chips(rig, "job", 2)) == 2
    assert stays(lambda: len(rig.api.requests) == requests, 0.5)
    assert rig.kubelet.list_calls == []
    rig.api.stop()
    assert dict(rig.kubelet.allocate(["Ascend910-3", "Ascend910-7"]).envs) == {VISIBLE: "3,7"}


@pytest.mark.parametrize("device", ["Ascend910-8", "Ascend310P-0", "Ascend910-5c.1cpu.16g-100-0"])
def test_unknown_device_is_refused_by_name(rig, device):
    rig.start_with_metrics("--standalone")
    with pytest.raises(AdmissionError, match=re.escape(device)):
        rig.kubelet.allocate(["Ascend910-0", device])
    until(lambda: rig.scrape("ascend_device_plugin_allocations_total", outcome="unknown_device") == [1])


def test_device_nodes_and_driver_mounts_are_passed_on_request(rig):
    shared = ["davinci_manager", "devmm_svm", "hisi_hdc"]
    for name in [*shared, *(f"davinci{n}" for n in range(8))]:
        (rig.host / "dev" / name).touch()
    rig.start_plugin("--standalone", "--pass_device_specs")
    reply = rig.kubelet.allocate(["Ascend910-2", "Ascend910-5"])
    assert {device.host_path for device in reply.devices} == {f"/dev/{n}" for n in ["davinci2", "davinci5", *shared]}
    assert any(mount.host_path.startswith("/usr/local/Ascend/driver") and mount.read_only for mount in reply.mounts)


@pytest.mark.parametrize(
    ("preset", "group_size", "counts", "groups_used"),
    [
        ("910", 4, [1, 2, 4, 1], [1, 1, 1, 1]),
        ("910", 4, [3, 3, 2], [1, 1, 2]),
        ("910B Box16", 8, [2, 4, 8, 2], [1, 1, 1, 1]),
        ("910C", 2, [1, 2, 4, 1, 8], [1, 1, 2, 1, 4]),
        ("310P Duo", 2, [1, 2, 1], [1, 1, 1]),
        ("310P Duo", 2, [1, 1, 2], [1, 1, 1]),
    ],
)
def test_pods_fill_the_node_without_splitting_a_ring_module_or_card(make_rig, preset, group_size, counts, groups_used):
    rig = make_rig(PRESETS[preset])
    rig.start_plugin("--standalone")
    placed = [run_on_chips(rig, f"job-{number}", count) for number, count in enumerate(counts)]
    assert [len({physical_id // group_size for physical_id in chips}) for chips in placed] == groups_used
    assert sorted(sum(placed, [])) == list(rig.driver.chips)


def test_placement_completes_the_module_that_an_init_container_began(make_rig):
    rig = make_rig(PRESETS["910C"])
    rig.start_plugin("--standalone")
    assert sorted(rig.kubelet.prefer(2, rig.kubelet.healthy(), ["Ascend910-7"])) == ["Ascend910-6", "Ascend910-7"]


def test_unhealthy_chip_gets_no_pod_and_an_ignored_code_changes_nothing(rig):
    rig.start_with_metrics("--standalone")
    rig.driver.set(0, health=1, codes="81078603")
    rig.driver.set(1, health=2, codes="80E01801")
    until(lambda: len(rig.scrape("ascend_device_plugin_chip_fault")) == 2)
    until(lambda: rig.kubelet.devices["Ascend910-1"] == "Unhealthy")
    assert run_on_chips(rig, "job", 7) == [0, 2, 3, 4, 5, 6, 7]
    assert "0x80E01801" in until(lambda: rig.events("ChipFenced"))[-1]
    rig.driver.set(1, health=0, codes="")
    until(lambda: rig.kubelet.devices["Ascend910-1"] == "Healthy")


@pytest.mark.slow
def test_chip_with_a_vnpu_is_not_offered_and_nothing_is_destroyed(rig):
    early = rig.driver.create_vnpu(2, "vir05_1c_16g")
    plugin = rig.start_plugin("--standalone", "--check_idle_vnpu_interval=1")
    assert list_offered(rig) == [0, 1, 3, 4, 5, 6, 7]
    plugin.wait_for_log("vNPU .* chip 2 ")
    late = rig.driver.create_vnpu(5, "vir10_3c_32g", used=1)
    until(lambda: list_offered(rig) == [0, 1, 3, 4, 6, 7])
    with pytest.raises(AdmissionError):
        rig.kubelet.allocate(["Ascend910-5"])
    run_check(rig, 0, "warn .*vNPU .* chip 2 ", "warn .*vNPU .* chip 5 ")
    assert (rig.driver.vnpus(), rig.driver.changes()) == ({early, late}, [])
    rig.driver.remove_vnpu(early)
    until(lambda: list_offered(rig) == [0, 1, 2, 3, 4, 6, 7])


def test_chip_does_not_come_back_because_its_vnpus_cannot_be_read(rig):
    rig.driver.create_vnpu(2, "vir05_1c_16g")
    plugin = rig.start_plugin("--standalone")
    rig.driver.set(2, fail_vnpu=-8010)
    plugin.wait_for_log("WARNING cannot list the vNPUs of chip 2 ")
    assert stays(lambda: 2 not in list_offered(rig), 1)


def test_filter_applies_at_start_and_after_an_edit(rig):
    rig.configure_node(filterDevices={"index": [7], "uuid": [rig.driver.uuid(0)]})
    rig.start_plugin("--standalone")
    assert sorted(rig.kubelet.devices) == [f"Ascend910-{n}" for n in range(1, 7)]
    with pytest.raises(AdmissionError):
        rig.kubelet.allocate(["Ascend910-7"])
    rig.configure_node(filterDevices={"index": [3]})
    until(lambda: list_offered(rig) == [0, 1, 2, 4, 5, 6, 7])


def test_node_gets_labels_and_no_annotation_and_no_pod_is_touched(rig):
    rig.enable_soft_slicing()
    rig.start_plugin("--standalone")
    run_on_chips(rig, "job", 1)
    until(lambda: rig.api.node_labels().get("huawei.com/driver.version") == DRIVER_VERSION)
    assert rig.api.node_labels()["node.kubernetes.io/npu.chip.name"] == "910B3"
    assert rig.node_annotations() == rig.api.pod_annotations("job") == {}
    assert [request for request in rig.api.requests if "/pods" in request] == []
    assert rig.driver.changes() == []
    assert not (rig.host / "usr/local/hami-vnpu-core").exists()


def test_without_credentials_or_a_node_name_it_serves_and_says_so_once(rig):
    del rig.environment["KUBECONFIG"], rig.environment["NODE_NAME"]
    plugin = rig.start_with_metrics("--standalone")
    until(lambda: status_of(rig, "/readyz") == 200)
    rig.driver.set(0, health=2)
    until(lambda: 0 not in list_offered(rig))
    rig.restart_kubelet()
    assert run_on_chips(rig, "job", 7) == [1, 2, 3, 4, 5, 6, 7]
    assert sum("credentials" in line for line in plugin.log().splitlines()) == 1
    assert rig.api.requests == []
    assert status_of(rig, "/healthz") == 200


def test_container_series_come_from_the_kubelet(rig):
    rig.start_with_metrics("--standalone")
    chips = run_on_chips(rig, "job", 2)
    limit = "hami_vgpu_memory_limit_bytes"
    until(lambda: rig.scrape(limit, namespace="default", pod="job", container="c0") == [65536 << 20] * 2)
    assert rig.scrape(limit, vdevice_index=1, device_uuid=rig.driver.uuid(chips[1]))
    assert rig.scrape("ascend_device_plugin_build_info", mode="standalone") == [1]
    assert rig.scrape("ascend_device_plugin_last_report_age_seconds") == []


@pytest.mark.no_fork
def test_check_with_no_flags_shows_who_holds_which_chip_and_nothing_of_hami(rig):
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    rig.api.forbidden.update(["get pods", "patch pods"])
    rig.start_plugin("--standalone")
    (held,) = run_on_chips(rig, "job", 1)
    run_check(rig, 0)
    output = check(rig.spawn("--check"), 0, "mode: +standalone", "resource: +huawei.com/Ascend910$")
    assert [n for n in range(8) if "default/job/c0" in find_row(output, rig.driver.uuid(n))] == [held]
    assert list_findings(output, "warn", "fail") == []
    assert not re.search("HAMi|handshake|lock|slicing", output)


def test_check_without_credentials_does_not_fail(rig):
    del rig.environment["KUBECONFIG"]
    rig.start_plugin("--standalone")
    output = run_check(rig, 0)
    assert not re.search("^ok +api", output, re.MULTILINE)


def test_empty_configmap_is_explained_and_never_taken_for_standalone_mode(rig):
    mount = rig.directory / "devices"
    (mount / "..2026_01_01").mkdir(parents=True)  # as the kubelet mounts an optional ConfigMap that does not exist
    (mount / "..data").symlink_to("..2026_01_01")
    plugin = rig.launch_plugin(f"--config_file={mount}", f"--metrics_address={rig.metrics_address}")
    advice = plugin.wait_for_log("daemonset-standalone.yaml")
    assert "HAMi" in advice and "ConfigMap" in advice
    until(lambda: rig.scrape("ascend_device_plugin_config_valid") == [0])
    assert (status_of(rig, "/healthz"), status_of(rig, "/readyz")) == (200, 503)
    check(rig.launch_plugin("--check", f"--config_file={mount}"), 1, "fail config: .*ConfigMap")
    assert rig.kubelet.registrations == []

    rig.config_file.rename(mount / "..data/device-config.yaml")
    (mount / "device-config.yaml").symlink_to("..data/device-config.yaml")
    until(lambda: status_of(rig, "/readyz") == 200)
    assert rig.kubelet.resource == "huawei.com/Ascend910B3"
    assert rig.scrape("ascend_device_plugin_config_valid") == [1]


def test_configmap_with_other_keys_is_refused_and_they_are_named(rig):
    mount = rig.directory / "devices"
    (mount / "..data").mkdir(parents=True)
    for key in ("npu.yaml", "gpu.yaml"):
        (mount / key).write_text("{}")
    process = rig.launch_plugin(f"--config_file={mount}")
    assert process.wait() == 1
    assert re.search("gpu.yaml, npu.yaml.*device-config.yaml", process.log())
    assert "..data" not in process.log()
