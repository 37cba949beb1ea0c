"""The daemon's decisions, in the order of its sections, and last its main job from end to end.

Expected values are those of HAMi, the Go plugin and the vendor's header. tests/ has the longer stories.
"""

import ctypes
import json
import re
from dataclasses import replace

import pytest

import ascend_device_plugin as plugin
from testbed.standins.driver import PRESETS, PROJECT
from testbed.standins.process import until
from testbed.standins.scheduler import Ask
from tests.helpers import (
    DATA,
    MODEL,
    chip,
    kubelet,
    load_config,
    node_entry,
    plan,
    pod,
    records_of,
    snapshot_of,
    stays,
)

ENTRY = "vnpus:\n- {chipName: X, commonWord: W, resourceName: a.io/W, memoryAllocatable: 64, %s}"
SMALL = "vir05_1c_16g"
LARGE = "vir10_3c_32g"
SOFT_NODE = load_config(nodes=node_entry("hami-vnpu-core: true"))


def device_config(settings):
    """A 910B3, whose templates give 4 containers per chip, under these global settings."""
    names = "chipName: 910B3, commonWord: Ascend910B3, resourceName: huawei.com/Ascend910B3"
    return f"vnpus: {{configs: [{{{names}, memoryAllocatable: 65536, templates: [{{memory: 16384}}]}}], {settings}}}"


# --- YAML ---


@pytest.mark.parametrize("number", ["16", '"16"', "0x10", "020", "1_6", "16.0", "+16", "' 16 '", "１６", "!x 16"])
def test_numbers_are_read_in_every_form(number):
    assert load_config(ENTRY % f"aiCore: {number}").models[0].ai_cores == 16


def test_anchors_merges_and_repeated_keys_work_as_in_go():
    bases = "old: &b {}\nbase: &b {commonWord: W, resourceName: a.io/W, memoryAllocatable: 8, aiCore: 1}\n"
    model = load_config(bases + "VNPUS: [{<<: *b, CHIPNAME: 910, aiCore: 2, aiCore: 3, unknown: [1]}]").models[0]
    assert (model.chip_name, model.common_word, model.ai_cores) == ("910", "W", 3)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "vnpus is missing"),
        ("just words", "the document must be a mapping"),
        ("vnpus: {configs: 3}", "vnpus.configs must be a list"),
        ("vnpus: [{chipName: X}]", "vnpus[0].commonWord is missing"),
        ("vnpus:\n\t- x", "line 2: not valid YAML"),
        ("vnpus: !<%ff> x", "not valid YAML"),
        ("vnpus: !%C0%80 x", "not valid YAML"),
        ("-" * 100_000, "the document must be a mapping"),
        (ENTRY % "aiCore: 3.5", "line 2: vnpus[0].aiCore is '3.5' but must be a whole number"),
        (ENTRY % "aiCore: -1", "vnpus[0].aiCore is '-1'"),
        (ENTRY % "memoryAllocatable: 64Gi", "is '64Gi' but must be a number from 0 up, without a unit"),
        (ENTRY % "commonWord: ../../x", "vnpus[0].commonWord is '../../x'"),
        (ENTRY % "templates: [{name: a}]", "vnpus[0].templates[0].memory is missing"),
        (ENTRY % "memoryAllocatable: 1001, templates: [{memory: 1}]", "give 1001 containers per chip"),
        (ENTRY % "templates: [{memory: 65}]", "give 0 containers per chip"),
        (device_config("hamiVnpuMode: ubs-virt"), "hamiVnpuMode is 'ubs-virt' but must be template, hami-core or"),
        (device_config("hamiCorePolicy: fair"), "hamiCorePolicy is 'fair' but must be one of spatial, dynamic"),
        ("a: " + "[" * 100_000, "past the limit of 64 levels"),
        ("a: &a [*a]", "alias *a has no finished anchor"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "200000 values"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_config_gets_one_line_with_file_key_and_cause(text, complaint):
    with pytest.raises(plugin.PluginError, match=rf"^devices\.yaml: .*{re.escape(complaint)}[^\n]*\Z"):
        load_config(text)


# --- Config ---


@pytest.mark.parametrize(
    ("file", "name", "common_word", "memory", "cores", "containers"),
    [
        ("config.yaml", "910A", "Ascend910A", 32768, 30, 15),
        ("config.yaml", "910B", "Ascend910A", 32768, 30, 15),
        ("config.yaml", "910ProB", "Ascend910ProB", 32768, 30, 15),
        ("config.yaml", "910B2", "Ascend910B2", 65536, 24, 8),
        ("config.yaml", "910B3", "Ascend910B3", 65536, 20, 4),
        ("config.yaml", "910B4-1", "Ascend910B4-1", 65536, 20, 4),
        ("config.yaml", "910B4", "Ascend910B4", 32768, 20, 4),
        ("config.yaml", "310P3", "Ascend310P", 21527, 8, 7),
        ("config.yaml", "Ascend910", "Ascend910C", 65536, 20, 4),
        ("config.yaml", "Ascend950DT", "Ascend950DT", 98304, 32, 1),
        ("examples/config-before-hami-2.7.yaml", "910B3", "Ascend910B", 65536, 20, 4),
        ("tests/data/list-with-other-vendors.yaml", "910B3", "Ascend910B", 65536, 20, 4),
        ("tests/data/mapping.yaml", "Ascend910", "Ascend910C", 65536, 20, 1),
    ],
)
def test_each_chip_has_hamis_figures(file, name, common_word, memory, cores, containers):
    model = plugin.choose_model(load_config((PROJECT / file).read_text()), [name])
    assert (model.common_word, model.resource) == (common_word, f"huawei.com/{common_word}")
    assert (model.memory_mib, model.ai_cores, model.containers_per_chip) == (memory, cores, containers)


def test_volcanos_configmap_holds_the_same_models():
    models = load_config((PROJECT / "examples/volcano-configmap.yaml").read_text()).models
    assert set(models) == {model for model in load_config().models if model.chip_name != "910B"}


def test_chip_names_match_whole():
    with pytest.raises(plugin.PluginError, match=r"no chipName '910B9'.*configured: 910A, 910B, 910ProB, 910B2"):
        plugin.choose_model(load_config(), ["910B9"])


def test_node_entry_overrides_the_device_config():
    nodes = (DATA / "node-config.yaml").read_text()
    devices = (DATA / "mapping.yaml").read_text().replace("hamiVnpuCore: false", "hamiVnpuCore: true")
    a, b, c = (load_config(devices, nodes, f"npu-node-{letter}").settings for letter in "abc")
    assert (a.soft_slicing, a.device_count, a.warnings) == (True, 8, ())
    assert (b.soft_slicing, b.filtered_cards) == (False, (4,))
    assert b.filtered_uuids == ("0A1B2C3D-4E5F6071-8293A4B5-C6D7E8F9-00C0FFEE",)
    assert "nodes[1].hami-vnpu-core is not set, which means false and overrides hamiVnpuCore: true" in b.warnings[0]
    assert (c.soft_slicing, c.device_count) == (True, None)
    assert "vDeviceCount = 8 (nodes.yaml: nodes[0].vDeviceCount)" in a.origins
    assert "mode = hami-core (devices.yaml: vnpus.hamiVnpuCore)" in c.origins


@pytest.mark.parametrize(
    ("common", "node", "soft_slicing", "containers"),
    [
        # The keys of HAMi 2.10 and earlier.
        ("hamiVnpuCore: true", None, True, 4),
        ("hamiVnpuCore: true", "vDeviceCount: 6", False, 6),
        ("hamiVnpuCore: false", "hami-vnpu-core: true", True, 4),
        # Those of HAMi 2.11.
        ("hamiVnpuMode: hami-core", None, True, 10),
        ("hamiVnpuMode: ' HamiCore ', deviceSplitCount: 7", None, True, 7),
        ("hamiVnpuMode: hami-core, deviceSplitCount: -1", None, True, 10),
        ("hamiVnpuMode: template, hamiVnpuCore: true, deviceSplitCount: 7", None, False, 4),
        ("hamiVnpuMode: '', hamiVnpuCore: true, deviceSplitCount: 7", "filterDevices: {}", True, 7),
        ("hamiVnpuMode: hami-core, deviceSplitCount: 7", "vDeviceCount: 6, deviceSplitCount: 5", True, 6),
        ("hamiVnpuMode: hami-core, deviceSplitCount: 7", "deviceSplitCount: 5", True, 5),
        ("hamiVnpuMode: hami-core", "hami-vnpu-core: false", False, 4),
        ("hamiVnpuMode: template", "hami-vnpu-core: true", True, 10),
        ("hamiVnpuMode: template", "hami-vnpu-core: false, hamiVnpuMode: hami-core", True, 10),
        ("hamiVnpuMode: enpu", None, False, 4),
    ],
)
def test_mode_and_containers_per_chip_follow_the_precedence(common, node, soft_slicing, containers):
    snapshot = snapshot_of([chip(0)], load_config(device_config(common), node_entry(node) if node else ""))
    assert (bool(snapshot.soft_library), snapshot.containers_per_chip) == (soft_slicing, containers)


def test_hami_2_11s_own_config_turns_soft_slicing_on():
    snapshot = snapshot_of([chip(0)], load_config((DATA / "hami-2.11.yaml").read_text()))
    assert (snapshot.containers_per_chip, snapshot.cores, snapshot.warnings) == (10, 100, ())
    annotations = plugin.build_node_annotations(snapshot)
    assert (annotations["hami-vnpu-core"], annotations["hami.io/enpu"]) == ("true", "false")


def test_hami_vnpu_core_beside_a_list_counts():
    assert load_config("hamiVnpuCore: true\n" + ENTRY % "").settings.soft_slicing


@pytest.mark.parametrize(
    ("common", "node", "warns"),
    [
        ("hamiVnpuMode: enpu", "", True),
        ("enpu: true", "", True),
        ("", "hamiVnpuMode: ENPU", True),
        ("hamiVnpuMode: enpu", "hami-vnpu-core: false", False),
        ("enpuPolicy: elastic", "", False),
    ],
)
def test_asking_for_enpu_gives_a_warning(common, node, warns):
    warnings = load_config(device_config(common), node_entry(node)).warnings
    assert ["asks for ENPU" in warning for warning in warnings] == [True] * warns


@pytest.mark.parametrize("text", ["vDeviceCount: 1001", "deviceCoreScaling: 0.5", "hami-vnpu-core: maybe"])
def test_bad_value_stops_only_its_own_node(text):
    complaint = f"nodes.yaml: line 1: nodes[0].{text.partition(':')[0]} is"
    with pytest.raises(plugin.PluginError, match=re.escape(complaint)):
        load_config(nodes=node_entry(text))
    assert load_config(nodes=node_entry(text), node_name="npu-node-b").settings == load_config().settings


def test_bad_value_stops_only_nodes_with_that_chip_model():
    config = load_config((PROJECT / "config.yaml").read_text().replace("21527", "21Gi"))
    assert plugin.choose_model(config, ["910B3"]) == MODEL
    with pytest.raises(plugin.PluginError, match="memoryAllocatable is '21Gi'"):
        plugin.choose_model(config, ["310P3"])


@pytest.mark.parametrize(
    ("nodes", "mistake"),
    [
        ("nodes:\n- name: npu-node-a\n  filterDevices: {index: [1]}\n  name: b", "line 4: nodes[0].name is repeated"),
        ("nodes:\n- nodeName: npu-node-a", "line 2: nodes[0] has no name"),
        ("nodes:\n- npu-node-a", "line 2: nodes[0] has no name"),
        ("nodes:\n- name: npu-*\n- name: NPU-*", "line 3: nodes[1] repeats the node npu-*"),
        ("nodes: []\nnodes: []", "line 2: nodes is repeated"),
        ("nodes:\n- name: b\nfilterDevices: {index: [1]}", "line 3: filterDevices is not a setting here"),
        ("nodes:\n- name: npu-*\n  filterDevices:\n  index: [1]", "line 4: nodes[0].index is not a setting here"),
        ("nodes:\n- name: npu-*\n  filterDevice: {index: [1]}", "line 3: nodes[0].filterDevice is not a setting here"),
        (node_entry("filterDevices: {index: [1], index: [2]}"), "nodes[0].filterDevices.index is repeated"),
        (node_entry("filterDevices: {uuids: [A]}"), "nodes[0].filterDevices.uuids is not a setting here"),
    ],
)
def test_slip_that_could_drop_a_filter_is_rejected_with_its_line(nodes, mistake):
    with pytest.raises(plugin.PluginError, match=re.escape(mistake)):
        load_config(nodes=nodes)


def test_harmless_forms_are_no_mistake():
    merged = "base: &b {vDeviceCount: 2}\nnodes: [{<<: *b, name: \u201cnpu-node-a\u201d, vDeviceCount: 3, comment: x}]"
    config = load_config(nodes=merged)
    assert config.settings.device_count == 3
    assert ["nodes[0].comment is not a setting" in warning for warning in config.warnings] == [True]
    assert load_config(nodes="nodes: [{name: b, notes: rack 4}]").warnings == ()
    for nodes in ("# none yet\nnodes:", "{kind: ConfigMap, data: {}}", "---\n"):
        assert load_config(nodes=nodes).settings == load_config().settings
    assert load_config(nodes=node_entry("filterDevices: {uuid: [A，B]}")).settings.filtered_uuids == ("A", "B")


def test_node_config_without_its_top_key_is_refused():
    with pytest.raises(plugin.PluginError, match="nodes.yaml: nodes is missing"):
        load_config(nodes="node: [{name: npu-node-a}]")


@pytest.mark.parametrize(("node_name", "count"), [("npu-a-1", 1), ("npu-a-2", 3), ("npu-b-1", 2), ("cpu-1", None)])
def test_own_name_wins_over_the_first_pattern_that_matches(node_name, count):
    entries = [("npu-[9-0]", 9), ("NPU-a-*", 1), ("npu-*", 2), ("npu-a-2", 3)]
    nodes = json.dumps({"nodes": [{"name": name, "vDeviceCount": number} for name, number in entries]})
    assert load_config(nodes=nodes, node_name=node_name).settings.device_count == count


@pytest.mark.parametrize(
    ("names", "resource"),
    [
        ("910A 910B 910ProB 910B2C 910B4-1 Ascend910", "huawei.com/Ascend910"),
        ("310P1 310P3", "huawei.com/Ascend310P"),
        ("310 310B1 310B4", "huawei.com/Ascend310"),
        ("Ascend950DT Ascend950PR", "huawei.com/npu"),
    ],
)
def test_standalone_mode_uses_huaweis_names(names, resource):
    for name in names.split():
        snapshot = snapshot_of([chip(3, name)], load_config(standalone=True))
        assert snapshot.model.resource == resource
        assert list(plugin.list_kubelet_devices(snapshot)) == [f"{resource.partition('/')[2]}-3"]


# --- Chips ---

ROCE_PORT_DOWN = 0x81078603
IGNORED = frozenset([ROCE_PORT_DOWN])


def judge(now=100, previous=None, **readings):
    record = plugin.ChipRecord(chip(0), **{"health_level": 0, "fault_codes": (), "answered_at": 99, **readings})
    return plugin.judge_health(record, previous or plugin.ChipHealth(), IGNORED, now)


@pytest.mark.parametrize(
    ("readings", "is_healthy"),
    [
        ({}, True),
        ({"fault_codes": (0x80818200,)}, True),
        ({"health_level": 1, "fault_codes": (ROCE_PORT_DOWN,)}, True),
        ({"health_level": 1, "fault_codes": (ROCE_PORT_DOWN, 0x80E01801)}, False),
        ({"health_level": 1}, False),
        ({"health_level": 2, "fault_codes": (ROCE_PORT_DOWN,)}, True),
        ({"health_level": None, "error": "lost"}, False),
        ({"health_level": 2, "fault_codes": None, "answered_at": 99.9}, True),
        ({"health_level": 3, "fault_codes": None, "answered_at": 97}, False),
        ({"polling_since": 94}, True),
        ({"polling_since": 92}, False),
    ],
    ids=str,
)
def test_health_is_judged_from_the_readings(readings, is_healthy):
    assert judge(**readings).is_healthy() == is_healthy


@pytest.mark.parametrize("fault", [{"health_level": 2}, {"polling_since": 0}], ids=["unhealthy", "hung"])
def test_chip_is_healthy_again_three_seconds_after_its_fault(fault):
    health = judge(now=100, **fault)
    for now in (101, 102.9):
        health = judge(now=now, previous=health)
        assert not health.is_healthy()
    assert judge(now=103.1, previous=health).is_healthy()


@pytest.mark.parametrize(
    ("readings", "found", "gained"),
    [
        ({"health_level": 0}, {0, 1}, {1}),
        ({"health_level": 0}, {1}, set()),
        ({"health_level": 3}, {1}, {1}),
        ({"health_level": 0, "polling_since": 0}, {1}, {1}),
        ({"health_level": 0, "polling_since": 0}, {0}, set()),
        ({"answered_at": 90}, {0}, set()),
        ({"answered_at": 30}, {0}, {0}),
    ],
    ids=["more", "costs-one", "dead", "hung", "slow", "being-reset", "lost"],
)
def test_restart_must_gain_a_chip_and_cost_no_working_one(readings, found, gained):
    assert plugin.list_chips_to_gain(found, [plugin.ChipRecord(chip(0), **readings)], IGNORED, now=100) == gained


def test_910c_die_that_is_down_does_not_take_chip_0s_place():
    places = [(0, 0, 0), (0, 1, 1), (1, 0, 0), (1, 1, 2)]  # die 3 is down, and its neighbor has moved up
    addresses = [plugin.ChipAddress(card, device, n, n, n) for card, device, n in places]
    assert plugin.drop_duplicate_addresses(addresses) == [addresses[0], addresses[1], addresses[3]]


# --- Snapshot ---


def test_register_has_the_shape_that_every_scheduler_reads():
    assert plugin.build_node_annotations(snapshot_of([chip(0)]))["hami.io/node-register-Ascend910B3"] == (
        '[{"id":"U0","index":0,"count":4,"devmem":65536,"devcore":20,"type":"Ascend910B3","numa":0,"health":true,'
        '"devicevendor":"Ascend910B3","custominfo":{"NetworkID":0}}]'
    )


def register_of(chips, node=""):
    return plugin.build_scheduler_devices(snapshot_of(chips, load_config(nodes=node_entry(node))))


def test_filtering_a_chip_closes_the_index_but_keeps_the_networks():
    register = register_of([chip(n) for n in range(6)], "filterDevices: {index: [1]}")
    entries = [(entry["id"], entry["index"], entry["custominfo"]["NetworkID"]) for entry in register]
    assert entries == [("U0", 0, 0), ("U2", 1, 0), ("U3", 2, 0), ("U4", 3, 1), ("U5", 4, 1)]


def test_filtering_a_910c_die_keeps_the_other_modules_paired():
    register = register_of([chip(n, "Ascend910", per_card=2) for n in range(6)], "filterDevices: {uuid: [u1]}")
    entries = [(entry["index"], entry["custominfo"]["NetworkID"]) for entry in register]
    assert entries == [(0, 0), (2, 0), (3, 0), (4, 0), (5, 0)]


def test_filtering_every_chip_lists_them_as_unhealthy_since_hami_ignores_an_empty_list():
    snapshot = snapshot_of([chip(0)], load_config(nodes=node_entry("filterDevices: {index: [0, 2]}")))
    assert [(entry["count"], entry["health"]) for entry in plugin.build_scheduler_devices(snapshot)] == [(0, False)]
    assert plugin.list_kubelet_devices(snapshot) == {}
    assert snapshot.warnings == ("filterDevices has 2, which matches no chip; index is a card ID, here one of [0]",)


@pytest.mark.parametrize(("scaling", "cores"), [("", 100), ("deviceCoreScaling: 2.5", 250)])
def test_soft_node_advertises_percent_cores(scaling, cores):
    assert register_of([chip(0)], f"hami-vnpu-core: true, {scaling}")[0]["devcore"] == cores


def test_label_that_the_api_server_would_refuse_is_left_out():
    snapshot = snapshot_of([chip(0)])
    odd = replace(snapshot, hardware=replace(snapshot.hardware, driver_version="25.5.1 (build 7)"))
    assert plugin.build_node_labels(odd) == {"node.kubernetes.io/npu.chip.name": "910B3"}


# --- Pods ---


@pytest.mark.parametrize(
    ("text", "count"), [*((text, 2) for text in ["2", "+2", "2.", "2e0", "2000m", "0.2e1"]), ("1k", 1000)]
)
def test_limit_is_read_as_it_was_typed(text, count):
    assert plugin.parse_quantity(text) == count


@pytest.mark.parametrize(
    ("text", "holder"),
    [
        ("2026-03-02T10:00:00Z,lab,job", ("lab", "job")),
        ("2026-03-02T10:00:00.123456789Z,lab,job", ("lab", "job")),
        ("2026-03-02T18:00:00+08:00,lab,job.1", ("lab", "job.1")),
        ("2026-03-02T10:00:00Z", ("", "")),
        ("2026-03-02T10:00:00Z,lab,../../nodes/x", None),
        ("", None),
    ],
)
def test_lock_names_its_pod(text, holder):
    lock = plugin.parse_lock(plugin.parse_node({"metadata": {"annotations": {"hami.io/mutex.lock": text}}}))
    assert (lock and (lock.namespace, lock.name)) == holder


# --- Assignments ---


def test_template_name_stays_a_name():
    with pytest.raises(plugin.AllocationError, match="temp is not a template's name"):
        plugin.parse_assignments(pod("a", Ask(["U0"], "vir\nLD_PRELOAD=x", 1)), MODEL)


# --- Admission ---

ONE = Ask(["U0"])
RUNNING = {"running": {}}
SEEN = {"startTime": "2026-03-02T10:00:00Z"}


def in_state(*states):
    statuses = [{"name": f"c{n}", "state": state, "restartCount": 0} for n, state in enumerate(states)]
    return {"phase": "Running", "containerStatuses": statuses}


PULLS = pod("a", ONE, status=in_state({"waiting": {"reason": "ImagePullBackOff"}}) | SEEN | {"phase": "Pending"})


def names_of(candidates):
    return [f"{candidate.pod.name}/{candidate.container.name}" for candidate in candidates]


@pytest.mark.parametrize(
    ("pods", "state", "expected"),
    [
        pytest.param([pod("a", ONE), pod("queued", ONE)], kubelet("a"), ["a/c0"], id="queued"),
        pytest.param([pod("a", ONE), pod("b", Ask(["U0", "U1"]))], kubelet("a", "b"), ["a/c0"], id="count"),
        pytest.param([pod("a", ONE, ONE)], kubelet("a", served=["a/c0"]), ["a/c1"], id="half-served"),
        pytest.param([pod("a", ONE)], kubelet("a", served=["a/c0"]), [], id="served"),
        pytest.param([pod("a", ONE, status=SEEN)], kubelet("a"), ["a/c0"], id="admitted-again"),
        pytest.param([pod("a", ONE, status=SEEN), pod("b", ONE)], kubelet("a", "b"), ["b/c0"], id="rejected"),
        pytest.param([pod("a", ONE), pod("refused", ONE)], kubelet("a", "refused"), ["a/c0"], id="refused"),
        pytest.param([pod("a", ONE), pod("b", ONE, assigned=False)], kubelet("a", "b"), ["a/c0", "b/c0"], id="rival"),
        pytest.param([pod("a", ONE, status={"phase": "Running"}), PULLS], kubelet("a"), [], id="lost-checkpoint"),
    ],
)
def test_candidates_are_those_that_the_kubelet_could_be_asking_about(pods, state, expected):
    assert names_of(plugin.list_candidates(pods, MODEL, 1, state, refused_uids=["refused"])) == expected


def pending(name, version, uid=None, half_served=False):
    new_pod = pod(name, ONE, metadata={"resourceVersion": str(version), "uid": uid or name})
    return plugin.PendingContainer(new_pod, new_pod.containers[0], half_served)


def test_lock_of_an_admitted_pod_is_stale_even_if_our_patch_was_lost():
    assert not plugin.is_waiting_for_plugin(PULLS)
    assert plugin.is_waiting_for_plugin(pod("waiting", ONE))


def test_half_served_pod_goes_first():
    candidates = [pending("a", 1), pending("b", 2, half_served=True)]
    assert plugin.choose_first_bound(candidates, {}) == candidates[1]
    assert plugin.choose_by_bind_time(candidates, MODEL) == candidates[1]


BOUND = {"conditions": [{"type": "PodScheduled", "status": "True"}]}
OTHER_WORD = {"annotations": {"hami.io/Ascend910B-devices-allocated": "U0,Ascend910B,65536,0:;"}}


@pytest.mark.parametrize(
    ("patch", "advice"),
    [
        ({}, r"is default-scheduler\); use a nodeSelector, and remove spec.nodeName"),
        ({"status": BOUND}, r"is default-scheduler\); set the schedulerName .* --standalone"),
        ({"status": BOUND, "spec": {"schedulerName": "volcano"}}, r"is volcano\); recreate the pod: Volcano knows no"),
        ({"status": BOUND, "spec": {"schedulerName": "hami"}}, r"is hami\); check .* devices.ascend.enabled=true"),
        ({"status": BOUND, "metadata": OTHER_WORD}, "another commonWord than Ascend910B3"),
    ],
)
def test_pod_without_an_assignment_gets_the_advice_that_fits_it(patch, advice):
    assert re.search(advice, plugin.describe_no_assignment(pod("a", ONE, assigned=False, **patch), MODEL))


# --- Allocation ---


@pytest.mark.parametrize(("config", "variable"), [(SOFT_NODE, "NPU_MEM_QUOTA"), (None, "ASCEND_VNPU_SPECS")])
def test_pod_without_a_mode_follows_the_node(config, variable):
    env = plan(pod("a", Ask(["U0"], SMALL), hami="2.10"), snapshot_of([chip(0)], config)).env
    assert env.keys() & {"NPU_MEM_QUOTA", "ASCEND_VNPU_SPECS"} == {variable}


@pytest.mark.parametrize("hami", ["2.9", "2.11"])
def test_soft_slice_is_never_widened_to_a_whole_chip(hami):
    with pytest.raises(plugin.AllocationError, match=r"soft slice \(4096 of 65536 MiB\), which this node does not"):
        plan(pod("a", Ask(["U0"], quota_mib=4096), hami=hami), snapshot_of([chip(0)]))


def test_size_comes_from_the_annotation_that_hamis_webhook_guards():
    edited = {"annotations": {"huawei.com/Ascend910B3": '[{"UUID":"U0","memory":65536}]'}}
    sliced = pod("a", Ask(["U0"], quota_mib=4096), hami="2.11", metadata=edited)
    assert plan(sliced, snapshot_of([chip(0)], SOFT_NODE)).env["NPU_MEM_QUOTA"] == "4096"


def test_whole_first_chip_does_not_widen_a_slice_on_the_second():
    mixed = {"annotations": {"hami.io/Ascend910B3-devices-allocated": "U0,Ascend910B3,65536,0:U1,Ascend910B3,99,0:;"}}
    with pytest.raises(plugin.AllocationError, match="slices of different sizes"):
        plan(pod("a", Ask(["U0", "U1"]), metadata=mixed), snapshot_of([chip(0), chip(1)]))


def test_pod_that_asks_for_hami_core_gets_a_soft_slice_even_of_a_whole_chip():
    whole = pod("a", Ask(["U0"]), hami="2.10", mode="hami-core")
    assert plan(whole, snapshot_of([chip(0)], SOFT_NODE)).env["NPU_MEM_QUOTA"] == "65536"


def test_cordoned_chip_takes_no_new_pod():
    with pytest.raises(plugin.AllocationError, match="chip 0 .* is cordoned"):
        plan(pod("a", ONE), snapshot_of([chip(0)], cordon="0"))


def test_preference_keeps_required_ids_and_adds_the_assigned_chips():
    devices = [plugin.AssignedDevice(uuid, "Ascend910B3", 1, 0) for uuid in ("A", "B")]
    assert plugin.prefer_assigned_devices(devices, ["C-0", "B-2", "B-1", "A-0", "A-3"], ["A-3"], 2) == ["A-3", "B-1"]


@pytest.mark.parametrize(
    ("name", "per_card", "groups"),
    [
        ("910A", 1, [0] * 4 + [1] * 4),
        ("910B", 1, [0] * 4 + [1] * 4),
        ("910B3", 1, [0] * 8),
        ("910B2C", 1, [0] * 8 + [1] * 8),
        ("Ascend910", 2, [0, 0, 1, 1]),
        ("310P3", 2, [0, 0, 1, 1]),
    ],
)
def test_placement_groups_are_those_of_huaweis_scheduler(name, per_card, groups):
    chips = [chip(n, name, per_card) for n in range(len(groups))]
    snapshot = snapshot_of(chips, load_config(standalone=True))
    assert [plugin.get_placement_group(snapshot, each, 2) for each in chips] == groups


# --- Leaks ---

IDLE = plugin.Vnpu(chip(0), 100, SMALL, unbound=True)
SLICE = Ask(["U0"], SMALL)
OWN_TEMPLATE = [{"name": "ASCEND_VNPU_SPECS", "value": SMALL}]


def with_env_from(ask):
    plain = pod("env-from", ask)
    return replace(plain, containers=(replace(plain.containers[0], has_env_from=True),))


def with_ephemeral(state, **spec):
    status = {"ephemeralContainerStatuses": [{"name": "debug", "state": state}]}
    return pod("debugged", Ask([]), spec={"ephemeralContainers": [{"name": "debug", **spec}]}, status=status)


def list_owners(pods, replies=None, running_uids=()):
    records = records_of(replies or {}, running_uids)
    return plugin.list_possible_owners(pods, records, snapshot_of([chip(0), chip(1)]))


@pytest.mark.parametrize(
    ("owner", "leaked"),
    [
        (pod("running", SLICE, status=in_state(RUNNING)), False),
        (pod("just-bound", SLICE), False),
        (pod("creating", SLICE, status=in_state({"waiting": {"reason": "ContainerCreating"}})), False),
        (pod("restarts", SLICE, status=in_state({"terminated": {"exitCode": 0}})), False),
        (pod("init", SLICE._replace(init=True), Ask([])), False),
        (pod("unassigned", SLICE, assigned=False), False),
        (pod("own-env", spec={"containers": [{"name": "c", "env": OWN_TEMPLATE}]}), False),
        (with_env_from(Ask(["U1"], SMALL)), False),
        (with_env_from(Ask(["U0"])), False),
        (with_env_from(Ask(["U1"], LARGE)), True),
        (with_ephemeral(RUNNING, env=OWN_TEMPLATE), False),
        (with_ephemeral({}, envFrom=[]), False),
        (with_ephemeral(RUNNING), True),
        (with_ephemeral({"terminated": {"exitCode": 1}}, env=OWN_TEMPLATE), False),
        (pod("renamed", spec={"containers": [{"name": "c", "resources": {"limits": {"huawei.com/npu": 1}}}]}), False),
        (pod("go-1.0", Ask(["Ascend910B3-1"], SMALL)), False),
        (pod("go-1.0-other-template", Ask(["Ascend910B3-0"], LARGE)), True),
        (pod("no-image", SLICE, status=in_state({"waiting": {"reason": "ImagePullBackOff"}})), False),
        (pod("crashing", SLICE, status=in_state({"waiting": {"reason": "CrashLoopBackOff"}})), False),
        (pod("other-chip", Ask(["U1"], SMALL)), True),
        (pod("other-template", Ask(["U0"], LARGE)), True),
    ],
    ids=lambda value: getattr(value, "uid", ""),
)
def test_idle_vnpu_is_a_leak_only_if_no_container_could_own_it(owner, leaked):
    assert plugin.list_leaks([IDLE], list_owners([owner])) == [IDLE] * leaked


def test_container_that_an_earlier_plugin_gave_a_wrong_slice_keeps_its_vnpu():
    wrong_reply = {"ASCEND_VISIBLE_DEVICES": "0", "ASCEND_VNPU_SPECS": SMALL}
    owners = list_owners([pod("a", Ask(["U1"], LARGE))], {"a/c0": wrong_reply})
    assert plugin.list_leaks([IDLE], owners) == list(plugin.describe_doubtful_vnpus([IDLE], owners)) == []
    assert plugin.list_leaks([IDLE], list_owners([], {"ended/c0": wrong_reply})) == [IDLE]


def test_pod_that_runs_though_the_api_server_lacks_it_protects_every_vnpu():
    owners = list_owners([], running_uids=["force-deleted"])
    assert plugin.list_leaks([IDLE], owners) == []
    assert "UID force-deleted" in next(plugin.describe_doubtful_vnpus([IDLE], owners))


# --- Metrics text ---


def test_label_values_are_escaped_and_failed_readings_left_out():
    name = "hami_vgpu_memory_limit_bytes"
    samples = [plugin.Sample(name, {"pod": 'a"\\\nb'}, 1), plugin.Sample(name, {"pod": "c"}, None)]
    assert plugin.format_metrics(samples).splitlines()[1:] == [f"# TYPE {name} gauge", name + r'{pod="a\"\\\nb"} 1']


# --- Driver ---


@pytest.mark.parametrize("name", [name for name in vars(plugin) if name.startswith("dcmi_")])
def test_struct_matches_the_vendors_header(name):
    struct = getattr(plugin, name)
    layout = json.loads((DATA / "dcmi-layout.json").read_text())[name]
    fields = [field for base in struct.__mro__ for field, _ in vars(base).get("_fields_", ())]
    assert {field: [getattr(struct, field).offset, getattr(struct, field).size] for field in fields} == layout["fields"]
    assert ctypes.sizeof(struct) == layout["size"]


# --- The main job ---


def test_three_containers_get_their_own_slices_and_the_node_falls_silent(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.driver.set(2, uuid="D25BF66C-C024B1-4F0DA293-82528485-104301E3")
    daemon = rig.start_plugin()
    request = rig.kubelet.registrations[0]
    assert request.version == "v1beta1"
    assert (rig.kubelet.directory / request.endpoint).samefile(rig.kubelet.directory / "Ascend310P.sock")
    assert request.resource_name == "huawei.com/Ascend310P"
    assert len(rig.kubelet.healthy()) == 28
    assert "D25BF66C-00C024B1-4F0DA293-82528485-104301E3-6" in rig.kubelet.healthy()
    assert [(entry["index"], entry["count"]) for entry in rig.report()] == [(0, 7), (1, 7), (2, 7), (3, 7)]
    handshake = rig.node_annotations()["hami.io/node-handshake-Ascend310P"]
    assert re.fullmatch(r"Reported_\d{4}\.\d\d\.\d\d \d\d:\d\d:\d\d", handshake)
    assert rig.node_annotations()["hami-vnpu-core"] == "false"

    assert rig.run_pod("job", rig.ask(6, template="vir01"), rig.ask(6, template="vir02"), rig.ask(), rig.ask(3)) == [
        {"ASCEND_VISIBLE_DEVICES": "6", "ASCEND_VNPU_SPECS": "vir01"},
        {"ASCEND_VISIBLE_DEVICES": "6", "ASCEND_VNPU_SPECS": "vir02"},
        {"ASCEND_VISIBLE_DEVICES": "3"},
    ]
    until(lambda: rig.api.pod_annotations("job")["hami.io/bind-phase"] == "success")
    daemon.wait_for_log("container c3")
    log = daemon.log()
    requests = len(rig.api.requests)
    assert stays(lambda: (daemon.log(), len(rig.api.requests)) == (log, requests), 4)  # longer than any poll
    assert daemon.stop() == 0
    assert not (rig.kubelet.directory / "Ascend310P.sock").exists()
