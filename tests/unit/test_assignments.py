"""Reading a pod's assignment, and planning what each of its containers gets."""

import json
from dataclasses import replace

import pytest

import ascend_device_plugin as plugin
from testbed.standins.scheduler import Ask, format_assignment
from tests.allocation import SMALL, sliced, whole
from tests.helpers import MODEL, chip, load_config, node_entry, plan, pod, snapshot_of

CHIPS = [chip(number) for number in range(4)]
NODE = snapshot_of(CHIPS)
SOFT_NODE = snapshot_of(CHIPS, load_config(nodes=node_entry("hami-vnpu-core: true")))
DETAILS = "huawei.com/Ascend910B3"
TO_ALLOCATE = "hami.io/Ascend910B3-devices-to-allocate"
SERVED = "hami.io/Ascend910B3-devices-served"
BIND_PHASE = "hami.io/bind-phase"
ONE_CHIP = {"limits": {"huawei.com/Ascend910B3": "1"}}
ONLY_MEMORY = {"limits": {"huawei.com/Ascend910B3-memory": "16384"}}


def ask(*numbers, **options):
    return Ask([f"U{number}" for number in numbers], **options)


def annotated(annotations, *asks, **patch):
    return pod("job", *asks, metadata={"annotations": annotations}, **patch)


def with_groups(groups, *asks, **patch):
    """The scheduler wrote these groups, whatever containers the pod has."""
    return annotated(format_assignment("Ascend910B3", groups, "2.9"), *asks, **patch)


def list_assigned(job):
    assignments = plugin.parse_assignments(job, MODEL)
    return {each.container.name: [device.uuid for device in each.devices] for each in assignments}


# --- Reading the annotations ---


@pytest.mark.parametrize("details", [5, [{"UUID": "U1", "memory": "much"}], [{"UUID": "U1", "core": 0.5}]], ids=str)
def test_json_of_the_wrong_type_is_refused(details):
    with pytest.raises(plugin.AllocationError, match="cannot be read"):
        plan(annotated({DETAILS: json.dumps(details)}, ask(1)), NODE)


def test_init_container_borrows_from_the_first_app_container_that_has_enough_chips():
    job = with_groups([ask(1), ask(2, 3)], ask(0, 0, init=True), ask(1), ask(2, 3))
    assert list_assigned(job) == {"c0": ["U2", "U3"], "c1": ["U1"], "c2": ["U2", "U3"]}


def test_app_container_without_an_npu_takes_no_group_from_an_old_hami():
    job = with_groups([ask(), ask(1)], ask(0, init=True), ask(), ask(1))
    assert list_assigned(job) == {"c0": ["U1"], "c2": ["U1"]}


@pytest.mark.parametrize("resources", [(ONLY_MEMORY, ONE_CHIP), (ONE_CHIP, ONLY_MEMORY)], ids=["second", "first"])
def test_only_filled_group_goes_to_the_only_container_that_asks_for_a_chip(resources):
    containers = [{"name": "asks" if each is ONE_CHIP else "other", "resources": each} for each in resources]
    assert list_assigned(with_groups([ask(), ask(1)], spec={"containers": containers})) == {"asks": ["U1"]}


# --- Serving or refusing ---


def test_pod_that_was_marked_as_served_is_no_copy_of_itself():
    assert plan(annotated({SERVED: "job,1,", TO_ALLOCATE: ";", BIND_PHASE: "success"}, ask(1)), NODE).env == whole(1)


def test_copy_of_a_hami_pod_is_refused_even_if_its_bind_phase_is_still_allocating():
    with pytest.raises(plugin.AllocationError, match="is a copy"):
        plan(annotated({SERVED: "original,1,", TO_ALLOCATE: ";", BIND_PHASE: "allocating"}, ask(1)), NODE)


def test_pod_that_was_refused_before_is_told_so():
    with pytest.raises(plugin.AllocationError, match="refused before"):
        plan(annotated({BIND_PHASE: "failed"}, ask(1)), NODE)


@pytest.mark.parametrize("mode", ["", "hami-core"])
def test_template_from_a_scheduler_that_knows_no_soft_slices_stays_a_template(mode):
    assert plan(pod("job", ask(1, template=SMALL), mode=mode), SOFT_NODE).env == sliced(1, SMALL)


def test_whole_chip_stays_whole_on_a_node_with_soft_slicing():
    assert plan(pod("job", ask(1), hami="2.10"), SOFT_NODE).env == whole(1)


def test_cordoned_chip_refuses_only_its_own_pods():
    snapshot = snapshot_of(CHIPS, cordon="2")
    assert plan(pod("job", ask(1)), snapshot).env == whole(1)
    with pytest.raises(plugin.AllocationError, match="is cordoned"):
        plan(pod("job", ask(2)), snapshot)


@pytest.mark.parametrize(
    ("key", "text", "phase"),
    [
        ("hami.io/vgpu-devices-to-allocate", "GPU-1,NVIDIA,1000,0:;", "allocating"),
        ("hami.io/vgpu-devices-to-allocate", ",,0,0:;", "success"),
        ("hami.io/vgpu-devices-to-allocate", "U1,Ascend910B3,65536,0:;", "success"),
        (TO_ALLOCATE, "U1,Ascend910B3,65536,0:GPU-1,NVIDIA,1000,0:;", "success"),
    ],
    ids=["a-gpu", "a-placeholder", "our-chip-in-their-list", "their-gpu-in-our-list"],
)
def test_bind_phase_is_left_only_to_a_plugin_that_has_a_device_to_allocate(key, text, phase):
    job = annotated({key: text}, ask(1))
    assert (job.annotations | plugin.build_served_annotations(job, MODEL))[BIND_PHASE] == phase


def test_log_line_of_an_allocation_leaves_out_the_shared_memory_paths():
    line = plugin.format_env(plan(pod("job", ask(1, quota_mib=1000)), SOFT_NODE).env)
    assert line == "ASCEND_VISIBLE_DEVICES=1 NPU_MEM_QUOTA=1000"


@pytest.mark.parametrize(
    ("name", "allows_single_die", "lone"), [("Ascend910", False, [2]), ("Ascend910", True, []), ("310P3", False, [])]
)
def test_only_a_910c_die_without_the_other_of_its_module_is_lone(name, allows_single_die, lone):
    chips = [chip(number, name, per_card=2) for number in range(3)]
    hardware = replace(NODE.hardware, allows_single_die=allows_single_die)
    assert [die.physical_id for die in plugin.list_lone_dies(chips, hardware)] == lone


# --- Preferred devices ---


def test_preference_is_never_larger_than_the_kubelet_asks():
    (assignment,) = plugin.parse_assignments(pod("job", ask(1, 2)), MODEL)
    assert plugin.prefer_assigned_devices(assignment.devices, ["U1-0", "U2-0"], [], 1) == ["U1-0"]


def test_standalone_preference_copes_with_an_unknown_device_and_with_too_few():
    assert plugin.prefer_close_devices({"a": 0, "b": 1}, ["a", "gone"], ["gone"], 3) == ["gone", "a"]
