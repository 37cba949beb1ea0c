"""The daemon's decisions, in the order of its sections, and last its main job from end to end.

Expected values are those of HAMi, the Go plugin and the vendor's header. tests/ has the longer stories.
"""

import ctypes
import json
import re

import pytest

import ascend_device_plugin as plugin
from testbed.driver import PRESETS, PROJECT
from testbed.scheduler import Ask
from tests.helpers import DATA, MODEL, chip, load_config, pod, stays, view_of

ENTRY = "vnpus:\n- {chipName: X, commonWord: W, resourceName: a.io/W, memoryAllocatable: 64, %s}"


def node_entry(text):
    return f"nodes: [{{name: npu-node-a, {text}}}]"


# --- Config ---


@pytest.mark.parametrize(
    ("file", "name", "word", "memory", "cores", "slots"),
    [
        ("config.yaml", "910A", "Ascend910A", 32768, 30, 15),
        ("config.yaml", "910B", "Ascend910A", 32768, 30, 15),
        ("config.yaml", "910B2", "Ascend910B2", 65536, 24, 8),
        ("config.yaml", "910B3", "Ascend910B3", 65536, 20, 4),
        ("config.yaml", "910B4-1", "Ascend910B4-1", 65536, 20, 4),
        ("config.yaml", "910B4", "Ascend910B4", 32768, 20, 4),
        ("config.yaml", "310P3", "Ascend310P", 21527, 8, 7),
        ("config.yaml", "Ascend910", "Ascend910C", 65536, 20, 4),
        ("examples/config-before-hami-2.7.yaml", "910B3", "Ascend910B", 65536, 20, 4),
        ("tests/data/list-with-other-vendors.yaml", "910B3", "Ascend910B", 65536, 20, 4),
        ("tests/data/mapping.yaml", "Ascend910", "Ascend910C", 65536, 20, 1),
    ],
)
def test_each_chip_has_hamis_figures(file, name, word, memory, cores, slots):
    model = plugin.choose_model(load_config((PROJECT / file).read_text()), [name])
    assert (model.word, model.resource) == (word, f"huawei.com/{word}")
    assert (model.memory_mib, model.ai_cores, model.slots) == (memory, cores, slots)


def test_volcanos_configmap_holds_the_same_models():
    models = load_config((PROJECT / "examples/volcano-configmap.yaml").read_text()).models
    assert list(models) == [model for model in load_config().models if model.chip_name != "910B"]


@pytest.mark.parametrize("number", ["16", '"16"', "0x10", "020", "1_6", "16.0", "+16", "' 16 '", "１６"])
def test_numbers_are_read_in_every_form(number):
    assert load_config(ENTRY % f"aiCore: {number}").models[0].ai_cores == 16


def test_anchors_merges_and_repeated_keys_work_as_in_go():
    base = "base: &b {commonWord: W, resourceName: a.io/W, memoryAllocatable: 8, aiCore: 1}\n"
    model = load_config(base + "VNPUS: [{<<: *b, CHIPNAME: 910, aiCore: 2, aiCore: 3, unknown: [1]}]").models[0]
    assert (model.chip_name, model.word, model.ai_cores) == ("910", "W", 3)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "vnpus is missing"),
        ("just words", "the document must be a mapping"),
        ("vnpus: {configs: 3}", "vnpus.configs must be a list"),
        ("vnpus: [{chipName: X}]", "vnpus[0].commonWord is missing"),
        ("vnpus:\n\t- x", "line 2: not valid YAML"),
        (ENTRY % "aiCore: 3.5", "vnpus[0].aiCore is '3.5' but must be a whole number"),
        (ENTRY % "aiCore: -1", "vnpus[0].aiCore is '-1'"),
        (ENTRY % "memoryAllocatable: 64Gi", "is '64Gi' but must be a number from 0 up, without a unit"),
        (ENTRY % "commonWord: ../../x", "vnpus[0].commonWord is '../../x'"),
        (ENTRY % "templates: [{name: a}]", "vnpus[0].templates[0].memory is missing"),
        (ENTRY % "memoryAllocatable: 1001, templates: [{memory: 1}]", "give 1001 slots"),
        (ENTRY % "templates: [{memory: 65}]", "give 0 slots"),
        ("a: " + "[" * 100_000, "past the limit of 64 levels"),
        ("a: &a [*a]", "alias *a has no finished anchor"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "200000 values"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_config_gets_one_line_with_file_key_and_cause(text, complaint):
    with pytest.raises(plugin.PluginError, match=rf"^devices\.yaml: .*{re.escape(complaint)}[^\n]*\Z"):
        load_config(text)


def test_chip_names_match_whole():
    with pytest.raises(plugin.PluginError, match=r"no chipName '910B2C'.*configured: 910A, 910B, 910B2, 910B3"):
        plugin.choose_model(load_config(), ["910B2C"])


def test_node_entry_overrides_the_device_config():
    nodes = (DATA / "node-config.yaml").read_text()
    devices = (DATA / "mapping.yaml").read_text().replace("hamiVnpuCore: false", "hamiVnpuCore: true")
    a, b, c = (load_config(devices, nodes, f"npu-node-{letter}") for letter in "abc")
    assert (a.soft, a.slots, a.warnings) == (True, 8, ())
    assert (b.soft, b.hidden_cards, b.hidden_uuids) == (False, (4,), ("0A1B2C3D-4E5F6071-8293A4B5-C6D7E8F9-00C0FFEE",))
    assert "nodes[1].hami-vnpu-core is not set, which means false and overrides hamiVnpuCore: true" in b.warnings[0]
    assert (c.soft, c.slots) == (True, 0)
    assert "vDeviceCount = 8 (nodes.yaml: nodes[0].vDeviceCount)" in a.origins
    assert "soft slicing = true (devices.yaml: vnpus.hamiVnpuCore)" in c.origins


@pytest.mark.parametrize("text", ["vDeviceCount: 1001", "deviceCoreScaling: 0.5", "hami-vnpu-core: maybe"])
def test_wrong_node_setting_is_refused(text):
    with pytest.raises(plugin.PluginError, match=re.escape(f"nodes.yaml: nodes[0].{text.partition(':')[0]} is")):
        load_config(nodes=node_entry(text))


def test_slips_that_would_drop_a_filter_are_not_silent():
    with pytest.raises(plugin.PluginError, match="nodes.yaml: nodes is missing"):
        load_config(nodes="node: [{name: npu-node-a}]")
    config = load_config(nodes="nodes: [{name: \u201cnpu-node-a\u201d, index: [1], filterDevices: {index: [0, 2]}}]")
    assert plugin.list_config_warnings(config, [plugin.Status(chip(0))]) == [
        "nodes.yaml: nodes[0].index is not a setting; check its spelling and indent",
        "filterDevices has 2, which matches no chip; index is a card ID, here one of [0]",
    ]
    assert load_config(nodes="# none yet\nnodes:").hidden_cards == ()
    assert load_config(nodes="{kind: ConfigMap, data: {}}").hidden_cards == ()
    assert load_config(nodes=node_entry("filterDevices: {uuid: [A\uff0cB]}")).hidden_uuids == ("A", "B")


# --- Chips ---


def test_register_has_the_shape_that_every_scheduler_reads():
    assert plugin.format_register(view_of([chip(0)])) == (
        '[{"id":"U0","index":0,"count":4,"devmem":65536,"devcore":20,"type":"Ascend910B3","numa":0,"health":true,'
        '"devicevendor":"Ascend910B3","custominfo":{"NetworkID":0}}]'
    )


def test_hiding_a_chip_closes_the_index_but_keeps_the_networks():
    view = view_of([chip(n) for n in range(6)], node_entry("filterDevices: {index: [1]}"))
    entries = [(e["id"], e["index"], e["custominfo"]["NetworkID"]) for e in json.loads(plugin.format_register(view))]
    assert entries == [("U0", 0, 0), ("U2", 1, 0), ("U3", 2, 0), ("U4", 3, 1), ("U5", 4, 1)]


def test_hiding_a_910c_die_keeps_the_other_modules_paired():
    view = view_of([chip(n, "Ascend910", divmod(n, 2)) for n in range(6)], node_entry("filterDevices: {uuid: [u1]}"))
    entries = [(e["index"], e["custominfo"]["NetworkID"]) for e in json.loads(plugin.format_register(view))]
    assert entries == [(0, 0), (2, 0), (3, 0), (4, 0), (5, 0)]


def test_hiding_every_chip_fences_them_since_hami_ignores_an_empty_list():
    view = view_of([chip(0)], node_entry("filterDevices: {index: [0]}"))
    assert [(e["count"], e["health"]) for e in json.loads(plugin.format_register(view))] == [(0, False)]
    assert plugin.list_devices(view) == {}


@pytest.mark.parametrize(("scaling", "cores"), [("", 100), ("deviceCoreScaling: 2.5", 250)])
def test_soft_node_advertises_percent_cores(scaling, cores):
    assert view_of([chip(0)], node_entry(f"hami-vnpu-core: true, {scaling}")).cores == cores


# --- Bookings ---


@pytest.mark.parametrize(
    ("lock", "holder"),
    [
        ("2026-03-02T10:00:00Z,lab,job", "lab/job"),
        ("2026-03-02T18:00:00+08:00,lab,job.1", "lab/job.1"),
        ("2026-03-02T10:00:00Z", ""),
        ("2026-03-02T10:00:00Z,lab,../../nodes/x", None),
        ("", None),
    ],
)
def test_lock_names_its_pod(lock, holder):
    assert plugin.parse_lock(lock) == holder


def test_template_name_stays_a_name():
    with pytest.raises(plugin.Refusal, match="temp is not a template's name"):
        plugin.parse_bookings(pod("a", Ask(["U0"], "vir\nLD_PRELOAD=x", 1)), MODEL)


# --- Allocation ---


def test_counter_copied_from_another_pod_does_not_count():
    copied = pod("a", Ask(["U0"]), metadata={"annotations": {"hami.io/Ascend910B3-devices-served": "other,1,ab"}})
    assert plugin.find_turn([copied], None, MODEL, 1).served == 0


def test_pod_half_served_by_the_go_plugin_goes_on_with_its_second_container():
    left = {"annotations": {"hami.io/Ascend910B3-devices-to-allocate": ";U1,Ascend910B3,65536,0:;;"}}
    turn = plugin.find_turn([pod("a", Ask(["U0"]), Ask(["U1"]), metadata=left)], None, MODEL, 1)
    assert plugin.plan_allocation(turn, view_of([chip(0), chip(1)]), False)[0].env == {"ASCEND_VISIBLE_DEVICES": "1"}


@pytest.mark.parametrize(("soft", "variable"), [("true", "NPU_MEM_QUOTA"), ("false", "ASCEND_VNPU_SPECS")])
def test_pod_without_a_mode_follows_the_node(soft, variable):
    turn = plugin.Turn(pod("a", Ask(["U0"], "vir05_1c_16g", 16384)), 0)
    grant, _ = plugin.plan_allocation(turn, view_of([chip(0)], node_entry(f"hami-vnpu-core: {soft}")), False)
    assert grant.env.keys() & {"NPU_MEM_QUOTA", "ASCEND_VNPU_SPECS"} == {variable}


def test_soft_slice_is_never_widened_to_a_whole_chip():
    with pytest.raises(plugin.Refusal, match="soft slice, which this node does not serve"):
        plugin.plan_allocation(plugin.Turn(pod("a", Ask(["U0"], quota_mib=99)), 0), view_of([chip(0)]), False)


def test_preference_keeps_required_ids_and_adds_the_booked_chips():
    slices = [plugin.Slice(uuid, 1, "", 0, 0) for uuid in ("A", "B")]
    assert plugin.prefer_devices(slices, ["C-0", "B-2", "B-1", "A-0", "A-3"], ["A-3"], 2) == ["A-3", "B-1"]


# --- Leaks ---

IDLE = plugin.Vnpu(chip(0), 100, "vir05_1c_16g", False)
SLICE = Ask(["U0"], "vir05_1c_16g")
OWN_TEMPLATE = {"name": "ASCEND_VNPU_SPECS", "value": "vir05_1c_16g"}


def with_env_from(ask):
    result = pod("env-from", ask)
    result.spec["containers"][0]["envFrom"] = [{"configMapRef": {"name": "settings"}}]
    return result


def in_state(state):
    return {"phase": "Running", "containerStatuses": [{"name": "c0", "state": state, "restartCount": 0}]}


@pytest.mark.parametrize(
    ("owner", "leaked"),
    [
        (pod("running", SLICE, status=in_state({"running": {}})), False),
        (pod("just-bound", SLICE), False),
        (pod("creating", SLICE, status=in_state({"waiting": {"reason": "ContainerCreating"}})), False),
        (pod("init", SLICE._replace(init=True), Ask([])), False),
        (pod("unbooked", SLICE, assigned=False), False),
        (pod("own-env", spec={"containers": [{"name": "c", "env": [OWN_TEMPLATE]}]}), False),
        (with_env_from(Ask(["U1"], "vir05_1c_16g")), False),
        (with_env_from(Ask(["U0"])), False),
        (with_env_from(Ask(["U1"], "vir10_3c_32g")), True),
        (pod("renamed", spec={"containers": [{"name": "c", "resources": {"limits": {"huawei.com/npu": 1}}}]}), False),
        (pod("no-image", SLICE, status=in_state({"waiting": {"reason": "ImagePullBackOff"}})), True),
        (pod("crashing", SLICE, status=in_state({"waiting": {"reason": "CrashLoopBackOff"}})), True),
        (pod("finished", SLICE, status={"phase": "Succeeded"}), True),
        (pod("other-chip", Ask(["U1"], "vir05_1c_16g")), True),
        (pod("other-template", Ask(["U0"], "vir10_3c_32g")), True),
    ],
    ids=lambda value: getattr(value, "uid", ""),
)
def test_idle_vnpu_is_a_leak_only_if_no_container_could_own_it(owner, leaked):
    assert bool(plugin.find_leaks([IDLE], [owner], {}, MODEL)[0]) == leaked


def test_pod_that_only_the_kubelet_knows_protects_every_vnpu():
    leaks, doubts = plugin.find_leaks([IDLE], [], {"default/force-deleted": {"main"}}, MODEL)
    assert not leaks
    assert "default/force-deleted" in doubts[0]


# --- Metrics text ---


def test_label_values_are_escaped_and_failed_readings_left_out():
    name = "hami_vgpu_memory_limit_bytes"
    lines = plugin.format_metrics([(name, {"pod": 'a"\\\nb'}, 1), (name, {"pod": "c"}, None)]).splitlines()
    assert lines[1:] == [f"# TYPE {name} gauge", name + r'{pod="a\"\\\nb"} 1']


# --- Driver ---


@pytest.mark.parametrize("name", [name for name in vars(plugin) if name.startswith("dcmi_")])
def test_struct_matches_the_vendors_header(name):
    struct, layout = getattr(plugin, name), json.loads((DATA / "dcmi-layout.json").read_text())[name]
    fields = [field for base in struct.__mro__ for field, _ in vars(base).get("_fields_", ())]
    assert {field: [getattr(struct, field).offset, getattr(struct, field).size] for field in fields} == layout["fields"]
    assert ctypes.sizeof(struct) == layout["size"]


# --- The main job ---


def test_three_containers_get_their_own_slices_and_the_node_falls_silent(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.driver.set(2, uuid="D25BF66C-C024B1-4F0DA293-82528485-104301E3")
    daemon = rig.start_plugin()
    request = rig.kubelet.registrations[0]
    assert (request.version, request.endpoint) == ("v1beta1", "Ascend310P.sock")
    assert request.resource_name == "huawei.com/Ascend310P"
    assert len(rig.kubelet.healthy()) == 28
    assert "D25BF66C-00C024B1-4F0DA293-82528485-104301E3-6" in rig.kubelet.healthy()
    assert [(entry["index"], entry["count"]) for entry in rig.report()] == [(0, 7), (1, 7), (2, 7), (3, 7)]
    handshake = rig.api.node_annotations()["hami.io/node-handshake-Ascend310P"]
    assert re.fullmatch(r"Reported_\d{4}\.\d\d\.\d\d \d\d:\d\d:\d\d", handshake)
    assert rig.api.node_annotations()["hami-vnpu-core"] == "false"

    assert rig.run_pod("job", rig.ask(6, template="vir01"), rig.ask(6, template="vir02"), rig.ask(), rig.ask(3)) == [
        {"ASCEND_VISIBLE_DEVICES": "6", "ASCEND_VNPU_SPECS": "vir01"},
        {"ASCEND_VISIBLE_DEVICES": "6", "ASCEND_VNPU_SPECS": "vir02"},
        {"ASCEND_VISIBLE_DEVICES": "3"},
    ]
    assert rig.api.pod_annotations("job")["hami.io/bind-phase"] == "success"
    daemon.wait_for_log("container c3")
    log, requests = daemon.log(), len(rig.api.requests)
    assert stays(lambda: (daemon.log(), len(rig.api.requests)) == (log, requests), 2)
    assert daemon.stop() == 0
    assert not (rig.kubelet.folder / "Ascend310P.sock").exists()
