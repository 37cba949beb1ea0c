"""Manifests that were written for Huawei's plugin, or for a managed cloud's, run with no edit."""

import re

import pytest

from testbed.driver import DRIVER_VERSION, PRESETS, make_chip
from testbed.process import until
from testbed.scheduler import Ask, make_pod
from tests.allocation import SMALL, mounts_of
from tests.checking import check, list_findings, run_check, update_allocatable
from tests.helpers import stays

CLOUD_NAME = "huawei.com/ascend-1980"
BOTH_MODES = pytest.mark.parametrize("mode", [[], ["--standalone"]], ids=["scheduler", "standalone"])


def make_host_files(rig, *paths):
    for path in paths:
        file = rig.host / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def allocate(rig, name="job", chips=(0,)):
    """The reply for a new pod. In standalone mode the kubelet chooses as many chips."""
    return rig.admit(rig.assign(name, rig.ask(*chips), lock=False))["c0"]


def read_chips(reply):
    return sorted(map(int, reply.envs["ASCEND_VISIBLE_DEVICES"].split(",")))


def list_warnings(rig, *flags):
    return list_findings(run_check(rig, 0, flags=flags), "warn")


# --- Resource names ---


@pytest.mark.parametrize(("preset", "word"), [("910B", "ascend-1980"), ("310P Duo", "ascend-310")])
@pytest.mark.no_fork
def test_chips_are_offered_under_the_managed_clouds_name_and_no_other(make_rig, preset, word):
    rig = make_rig(PRESETS[preset])
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    rig.start_with_metrics("--standalone", f"--resource_name=huawei.com/{word}")
    assert [registration.resource_name for registration in rig.kubelet.registrations] == [f"huawei.com/{word}"]
    assert sorted(rig.kubelet.healthy()) == [f"{word}-{physical_id}" for physical_id in rig.driver.chips]
    assert len(read_chips(allocate(rig, chips=(2, 3)))) == 2
    until(lambda: len(rig.scrape("hami_vgpu_memory_limit_bytes", pod="job")) == 2)
    update_allocatable(rig)
    output = check(rig.spawn("--check"), 0, f"resource: +huawei.com/{word}$", r"\d.*default/job/c0")
    assert list_findings(output, "warn") == []


@pytest.mark.parametrize("names", [("", CLOUD_NAME), (CLOUD_NAME, "")], ids=["cloud's second", "cloud's first"])
def test_no_chip_is_offered_under_two_names(rig, names):
    first, second = ([f"--resource_name={name}"] * bool(name) for name in names)
    rig.start_plugin("--standalone", *first)
    rig.launch_plugin("--standalone", *second)
    until(lambda: rig.events("PluginConflict"))
    assert len(rig.kubelet.registrations) == 1


@pytest.mark.parametrize(
    "flags",
    [
        f"--resource_name={CLOUD_NAME}",
        "--standalone --resource_name=ascend-1980",
        "--standalone --resource_name=huawei.com/../ascend",
        "--standalone --resource_name=huawei.com/Ascend910,huawei.com/ascend-1980",
    ],
    ids=["under a scheduler", "no domain", "a path", "two names"],
)
def test_resource_name_that_cannot_work_is_refused(rig, flags):
    process = rig.launch_plugin(*flags.split())
    assert process.wait() == 2
    assert "--resource_name" in process.log() and "unknown flag" not in process.log()


def test_check_names_pending_pods_that_ask_for_another_ascend_name(rig):
    rig.start_plugin("--standalone", "--pass_device_specs")
    wishes = {"cloud": CLOUD_NAME, "inference": "huawei.com/ascend-310", "ours": "huawei.com/Ascend910"}
    wishes |= {"gpu": "nvidia.com/gpu", "placed": CLOUD_NAME}
    for name, resource in wishes.items():
        pod = make_pod(name, "npu-node-b", "any", [Ask([])], assigned=False)
        pod["spec"]["containers"][0]["resources"] = {"limits": {resource: "1"}}
        if name != "placed":
            del pod["spec"]["nodeName"]
        rig.api.create_pod(pod)
    warnings = list_warnings(rig)
    assert sorted(re.findall(r"default/(\w+)", "\n".join(warnings))) == ["cloud", "inference"]
    (cloud,) = [warning for warning in warnings if "default/cloud" in warning]
    assert re.search(f"^warn pods: .*{CLOUD_NAME}.*(--resource_name|resourceName)", cloud)


@BOTH_MODES
def test_check_names_another_plugins_name_in_lower_case(rig, mode):
    rig.start_plugin("--pass_device_specs", *mode)
    resources = {CLOUD_NAME: "8", "huawei.com/ascend-310": "0", "huawei.com/rdma": "4"}
    rig.api.update(rig.api.node_path, {"status": {"allocatable": resources}})
    (warning,) = list_warnings(rig, "--pass_device_specs")
    assert CLOUD_NAME in warning


# --- Labels ---

MEMORY_LABELS = ("mind-cluster/npu-chip-memory", "huawei.com/npu.chip.memory")


@pytest.mark.parametrize(
    ("chips", "accelerator", "memory"),
    [
        (PRESETS["910"][:1], "huawei-Ascend910", "32G"),
        ([make_chip("910B3", 0, 0, hbm_mib=65535)], "huawei-Ascend910", "63G"),
        (PRESETS["910C"][:2], "huawei-Ascend910", "64G"),
        (PRESETS["310P Duo"], "huawei-Ascend310P", None),
        ([make_chip("310", 0, 0)], "huawei-Ascend310", None),
        (PRESETS["310B"], None, None),
        ([make_chip("Ascend950PR", 0, 0, hbm_mib=131072)], "huawei-npu", "128G"),
    ],
    ids=["910", "910B", "910C", "310P", "310", "310B", "950"],
)
def test_standalone_node_gets_the_labels_of_huaweis_plugin(make_rig, chips, accelerator, memory):
    rig = make_rig(chips)
    rig.start_plugin("--standalone", "--resource_name=example.com/chip")
    expected = {
        "kubernetes.io/hostname": "npu-node-a",
        "accelerator": accelerator,
        **dict.fromkeys(["node.kubernetes.io/npu.chip.name", "huawei.com/npu.chip.name"], chips[0]["name"]),
        **dict.fromkeys(["huawei.com/driver.version", "huawei.com/npu.driver.version"], DRIVER_VERSION),
        **dict.fromkeys(MEMORY_LABELS, memory),
    }
    expected = {key: value for key, value in expected.items() if value}
    until(lambda: rig.api.node_labels().keys() >= expected.keys())
    assert rig.api.node_labels() == expected


def wait_for_reports(rig, count):
    def count_reports():
        return sum(request.startswith("PATCH /api/v1/nodes/") for request in rig.api.requests)

    total = count_reports() + count
    until(lambda: count_reports() >= total)


def test_label_that_someone_else_sets_is_never_overwritten_but_ours_follow_the_driver(rig):
    rig.set_constants(REPORT_SECONDS=0.3, REPORT_JITTER_SECONDS=0)
    rig.api.label_node({"accelerator": "nvidia-a100"})
    rig.start_plugin("--standalone")
    until(lambda: rig.api.node_labels().get("huawei.com/npu.chip.name") == "910B3")
    rig.api.label_node({"huawei.com/npu.chip.name": "reserved"})  # between two of our reports
    wait_for_reports(rig, 3)
    rig.plugin.stop()

    rig.driver.set_driver(version="26.0.0")
    rig.start_plugin("--standalone")
    until(lambda: rig.api.node_labels()["huawei.com/npu.driver.version"] == "26.0.0")
    labels = rig.api.node_labels()
    assert (labels["accelerator"], labels["huawei.com/npu.chip.name"]) == ("nvidia-a100", "reserved")
    assert labels["huawei.com/driver.version"] == "26.0.0"

    rig.api.label_node({"accelerator": None})
    until(lambda: rig.api.node_labels().get("accelerator") == "huawei-Ascend910")


def test_chip_whose_memory_cannot_be_read_costs_no_other_label(make_rig):
    rig = make_rig([make_chip("910ProB", 0, 0, fail_hbm=-8010)])
    rig.start_plugin("--standalone")
    until(lambda: "accelerator" in rig.api.node_labels())
    assert rig.api.node_labels().keys().isdisjoint(MEMORY_LABELS)  # its DDR is not its memory


# --- Mounts ---

HCCN_FILES = ["/etc/hccn.conf", "/usr/local/Ascend/driver/tools/hccn_tool", "/var/queue_schedule"]
NPU_SMI = "/usr/local/bin/npu-smi"


@BOTH_MODES
def test_files_for_jobs_across_nodes_are_given_read_only_once_the_host_has_them(rig, mode):
    rig.start_plugin("--pass_device_specs", *mode)
    assert mounts_of(allocate(rig, "bare")).keys().isdisjoint([*HCCN_FILES, NPU_SMI])

    rig.finish_pod("bare")
    make_host_files(rig, "/host/etc/hccn.conf", HCCN_FILES[1], "/host/var/queue_schedule/socket")
    make_host_files(rig, "/host/usr/local/sbin/npu-smi")
    mounts = mounts_of(allocate(rig, "sbin"))
    assert [mounts.get(path) for path in HCCN_FILES] == [(path, True) for path in HCCN_FILES]
    assert mounts[NPU_SMI] == ("/usr/local/sbin/npu-smi", True)

    rig.finish_pod("sbin")
    make_host_files(rig, f"/host{NPU_SMI}")
    assert mounts_of(allocate(rig, "both"))[NPU_SMI] == (NPU_SMI, True)


@BOTH_MODES
def test_mount_driver_false_leaves_our_mounts_out_and_keeps_the_device_nodes(rig, mode):
    make_host_files(rig, NPU_SMI, "/etc/ascend_install.info", *HCCN_FILES)
    rig.start_plugin("--pass_device_specs", "--mount_driver=false", *mode)
    reply = allocate(rig)
    assert mounts_of(reply) == {}
    assert {device.host_path for device in reply.devices} == {"/dev/davinci0", "/dev/davinci_manager"}


def test_mount_driver_false_keeps_what_enforces_a_soft_slice(rig):
    rig.enable_soft_slicing()
    rig.start_plugin("--pass_device_specs", "--mount_driver=false")
    mounts = mounts_of(rig.admit(rig.assign("job", rig.ask(0, quota_mib=1000)))["c0"])
    assert set(mounts) == {"/hami-vnpu-core", "/etc/ld.so.preload", "/hami-shared-region", "/hami-vnpu-shmem"}


def test_shipped_flags_give_the_same_reply_with_and_without_ascend_docker_runtime(rig):
    rig.start_plugin("--standalone", "--pass_device_specs")
    without = rig.kubelet.allocate(["Ascend910-3"])
    rig.plugin.stop()
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"  # a pod may still name another runtime
    rig.start_plugin("--standalone", "--pass_device_specs")
    assert rig.kubelet.allocate(["Ascend910-3"]) == without
    assert without.envs and without.devices and without.mounts


@pytest.mark.parametrize(
    ("chip", "word"),
    [
        (make_chip("Ascend950PR", 0, 0, pcie=""), "UB"),
        (make_chip("310B1", 0, 0), "310B"),
        (make_chip("310P1", 0, 0, pcie="", product="Atlas 200I SoC A1"), "SoC"),
        (make_chip("Ascend950PR", 0, 0), ""),
        (make_chip("310P3", 0, 0), ""),
    ],
    ids=["950 on UB", "310B", "200I SoC", "950 on PCIe", "310P"],
)
def test_check_says_which_hardware_needs_ascend_docker_runtime(make_rig, chip, word):
    rig = make_rig([chip])
    if word == "UB":
        make_host_files(rig, "/dev/uburma/udma0", "/dev/ummu/tid")
    rig.start_plugin("--standalone", "--pass_device_specs")
    warnings = list_warnings(rig, "--pass_device_specs")
    assert len(warnings) == bool(word)
    if word:
        assert warnings[0].startswith("warn runtime: ")
        assert word in warnings[0] and "Ascend Docker Runtime" in warnings[0]
        make_host_files(rig, "/etc/ascend-docker-runtime.d/base.list")
        assert not any("install" in warning for warning in list_warnings(rig, "--pass_device_specs"))


# --- Groups of chips ---


def prefer(rig, count, free, required=()):
    ids = rig.kubelet.prefer(count, [f"Ascend910-{n}" for n in free], [f"Ascend910-{n}" for n in required])
    return sorted(int(device_id.rpartition("-")[2]) for device_id in ids)


def count_whole_modules(dies):
    return sum(die % 2 == 0 and die + 1 in dies for die in dies)


def test_910c_gets_whole_modules_whenever_they_are_free(make_rig):
    rig = make_rig(PRESETS["910C"])
    rig.start_plugin("--standalone")
    assert prefer(rig, 2, [0, 3, 4, 5, 6]) == [4, 5]
    assert prefer(rig, 4, [0, 3, 4, 5, 6, 9, 14, 15]) == [4, 5, 14, 15]
    assert prefer(rig, 1, [0, 1, 3, 4, 5]) == [3]
    assert count_whole_modules(prefer(rig, 3, [0, 3, 4, 5, 6])) == 1
    assert prefer(rig, 2, [0, 3]) == [0, 3]


def run_on_dies(rig, name, *dies):
    """Run a pod on just these dies, in either mode."""
    pod = rig.assign(name, rig.ask(*dies), lock=False)
    if rig.standalone:
        ids = [f"Ascend910-{die}" for die in dies]
        rig.kubelet.add_pod(pod)
        rig.kubelet.record(pod, "c0", ids, rig.kubelet.allocate(ids))
    rig.admit(pod)


@BOTH_MODES
def test_half_a_910c_module_is_served_with_an_event_that_says_what_will_fail(make_rig, mode):
    rig = make_rig(PRESETS["910C"])
    plugin = rig.start_plugin(*mode)
    splits = {"apart": (0, 3), "one": (4,), "three": (6, 7, 8)}
    for name, dies in {"whole": (10, 11, 14, 15), **splits}.items():
        run_on_dies(rig, name, *dies)
    for name in splits:
        (event,) = until(lambda name=name: rig.api.pod_events("ModuleSplit", name))
        assert event["type"] == "Warning"
        assert "module" in event["message"] and "fail" in event["message"]
    plugin.wait_for_log("WARNING .*module")
    assert rig.api.pod_events("ModuleSplit", "whole") == []


@pytest.mark.parametrize(
    ("preset", "settings", "is_split"),
    [
        ("910C", {"single_die": 1}, False),
        ("910C", {"single_die": 1, "fail_die_policy": -8255}, True),
        ("310P Duo", {}, False),
    ],
    ids=["a die may go alone", "the driver does not say", "two chips on a card are no module"],
)
def test_whether_a_die_may_go_alone_is_the_drivers_word(make_rig, preset, settings, is_split):
    rig = make_rig(PRESETS[preset][:4])
    rig.driver.set_driver(**settings)
    plugin = rig.start_plugin()
    run_on_dies(rig, "job", 2)
    if is_split:
        until(lambda: rig.api.pod_events("ModuleSplit", "job"))
    else:
        assert stays(lambda: not rig.events("ModuleSplit") and "module" not in plugin.log(), 1)


def test_910b_with_16_chips_pairs_n_with_n_plus_8_above_one_ring(make_rig):
    rig = make_rig(PRESETS["910B Box16"])
    rig.start_plugin("--standalone")
    everything = set(range(16))
    cases = [
        (10, everything, []),
        (12, everything, []),
        (14, everything, []),
        (12, everything - {0, 9}, []),
        (10, everything - {3}, [7]),
        (10, everything, [14, 15]),
    ]
    for count, free, required in cases:
        chosen = prefer(rig, count, free, required)
        assert len(chosen) == count and set(required) <= set(chosen) <= free
        assert {chip ^ 8 for chip in chosen} == set(chosen)
    assert len({chip // 8 for chip in prefer(rig, 8, everything)}) == 1
    for count, free in [(9, everything), (10, everything - {0, 1, 2, 11, 12, 13})]:  # no pairing can be had
        assert len(set(prefer(rig, count, free)) & free) == count


# --- Metrics and config ---

CONTAINER_SERIES = ["container_npu_utilization", "container_npu_used_memory", "container_npu_total_memory"]


@BOTH_MODES
def test_huaweis_container_series_are_served_by_pod(rig, mode):
    rig.start_with_metrics("--npu_exporter_metrics", *mode)
    chips = read_chips(allocate(rig, chips=(2, 5)))
    if not mode:  # the figures of a chip are not those of one of its slices
        rig.run_pod("left", rig.ask(7, template=SMALL))
        rig.run_pod("right", rig.ask(7, template=SMALL))
    until(lambda: rig.scrape(CONTAINER_SERIES[0]))
    owner = {"namespace": "default", "pod_name": "job", "container_name": "c0", "node": "npu-node-a"}
    for chip in chips:
        labels = {"id": chip, "vdie_id": rig.driver.uuid(chip), "model_name": "910B3-Ascend-V1", **owner}
        assert [rig.scrape(name, **labels) for name in CONTAINER_SERIES] == [[7], [3000 + chip], [65536]]
    assert len(rig.scrape(CONTAINER_SERIES[0])) == 2


def test_huaweis_container_series_need_their_flag(rig):
    rig.start_with_metrics("--standalone")
    allocate(rig)
    until(lambda: rig.scrape("hami_vgpu_memory_limit_bytes", pod="job"))
    assert [rig.scrape(name) for name in CONTAINER_SERIES] == [[]] * 3


@pytest.mark.parametrize(("name", "memory_mib"), [("910B1", 65536), ("910B2C", 65536), ("Ascend950PR", 131072)])
def test_shipped_config_serves_the_chips_that_hami_lacks_as_whole_chips(make_rig, name, memory_mib):
    rig = make_rig([make_chip(name, 0, 0, hbm_mib=memory_mib)])
    rig.start_plugin()
    assert [(entry["count"], entry["devmem"]) for entry in rig.report()] == [(1, memory_mib)]
    assert rig.run_pod("job", rig.ask(0, quota_mib=memory_mib), mode="template") == [{"ASCEND_VISIBLE_DEVICES": "0"}]
