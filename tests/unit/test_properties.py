"""Seeded property-based tests of the parsers, the allocation rules and the clean-up of vNPUs.

Input is mostly valid, with a few faults planted in it, so that most cases get as far as the rule under test.
"""

import itertools
import json
import random
import re
from collections import Counter

import yaml
from hypothesis import given
from hypothesis import strategies as st

import ascend_device_plugin as plugin
from testbed.standins.scheduler import Ask
from tests.helpers import MODEL, chip, kubelet, load_config, node_entry, plan, pod, snapshot_of

TEMPLATES = ["vir05_1c_16g", "vir10_3c_32g"]
CHIPS = [chip(n) for n in range(3)]
TEMPLATE_NODE = snapshot_of(CHIPS)
SOFT_NODE = snapshot_of(CHIPS, load_config(nodes=node_entry("hami-vnpu-core: true")))
ODD_VALUES = [None, True, -1, 0, 3.5, 2**40, "", "x y", "16Gi", "\0", [], [1], {}, {"a": 1}]
CASES = 300


def spoil(tree, chance):
    """Replace one value, at any depth, with an odd one."""
    key = chance.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], (dict, list)) and tree[key] and chance.random() < 0.9:
        spoil(tree[key], chance)
    else:
        tree[key] = chance.choice(ODD_VALUES)


def make_configs(chance):
    entries = [
        {
            "chipName": name,
            "commonWord": f"Ascend{name}",
            "resourceName": f"huawei.com/Ascend{name}",
            "memoryAllocatable": 65536,
            "aiCore": 20,
            "templates": [{"name": "vir01", "memory": 16384}],
        }
        for name in ("910B3", "910B4")
    ]
    nodes = [{"name": name, "vDeviceCount": 6, "filterDevices": {"index": [1]}} for name in ("npu-node-a", "other")]
    vnpus = chance.choice([entries, {"hamiVnpuCore": False, "deviceCoreScaling": 1, "configs": entries}])
    return [{"vnpus": vnpus}, {"nodes": nodes}]


def test_config_with_an_odd_value_is_refused_in_one_line_or_keeps_its_filter_or_says_why_not():
    chance = random.Random(1)
    accepted = 0
    for _ in range(CASES):
        devices, nodes = make_configs(chance)
        spoil(chance.choice([devices, nodes]), chance)
        try:
            config = load_config(yaml.dump(devices), yaml.dump(nodes))
            snapshot = snapshot_of(CHIPS, config)
        except plugin.PluginError as error:
            assert re.fullmatch(r"(devices|nodes)\.yaml: .+", str(error))
            continue
        accepted += 1
        assert (snapshot.model.chip_name, snapshot.containers_per_chip >= 1) == ("910B3", True)
        if "{'name': 'npu-node-a', 'vDeviceCount': 6, 'filterDevices': {'index': [1]}}" in str(nodes):
            offered = [entry["id"] for entry in plugin.build_scheduler_devices(snapshot)]
            assert (offered, snapshot.containers_per_chip) == (["U0", "U2"], 6)
    assert accepted > CASES / 3


@given(st.text("[]{}:,-&*!|>'\"#?%<= \n\tab1\0", max_size=30))
def test_noise_is_refused_in_one_line(noise):
    try:
        load_config(noise)
    except plugin.PluginError as error:
        assert re.fullmatch(r"devices\.yaml: .+", str(error))
    else:
        raise AssertionError("noise was taken for a config")


@given(st.integers(1, 1000), st.integers(1, 2**20), st.randoms(use_true_random=False))
def test_spelling_does_not_change_a_config(containers, smallest, chance):
    def spell(key, value):
        forms = [value, f'"{value}"', *([hex(value), f"{value}.0", f"{value:_}"] if isinstance(value, int) else [])]
        return chance.choice([key, key.lower(), key.upper()]) + chance.choice([": ", "："]) + str(chance.choice(forms))

    memory = containers * smallest
    fields = {"chipName": "X", "commonWord": "W", "resourceName": "a.io/W", "memoryAllocatable": memory}
    sizes = chance.sample([smallest, smallest + 1, 2 * smallest], 3)
    parts = [spell(*field) for field in fields.items()]
    parts.append(f"templates: [{', '.join('{' + spell('memory', size) + '}' for size in sizes)}]")
    chance.shuffle(parts)
    shape = chance.choice(["vnpus: [{%s}]", "vnpus:\n  configs:\n  - {%s}"])
    model = load_config(shape % chance.choice([", ", "，"]).join(parts)).models[0]
    assert (model.memory_mib, model.containers_per_chip) == (memory, containers)


UUIDS = st.sampled_from(["U0", "U1", "U2"])
WHOLE_CHIPS = st.lists(UUIDS, unique=True).map(Ask)
ONE_TEMPLATE = st.tuples(UUIDS, st.sampled_from(TEMPLATES)).map(lambda pair: Ask([pair[0]], pair[1]))


@given(st.lists(WHOLE_CHIPS | ONE_TEMPLATE, min_size=1, max_size=5), st.sampled_from(["", ";", ",,0,0:;"]))
def test_each_container_gets_its_own_assignment_however_empty_groups_are_written(asks, empty_group):
    allocated = ""
    details = []
    for ask in asks:
        allocated += "".join(f"{uuid},Ascend910B3,65536,0:" for uuid in ask.uuids) + ";" if ask.uuids else empty_group
        details += [{"UUID": uuid, "temp": ask.template} for uuid in ask.uuids]
        if not ask.uuids and "," in empty_group:
            details.append({"temp": "vir01"})
    annotations = {"hami.io/Ascend910B3-devices-allocated": allocated, "huawei.com/Ascend910B3": json.dumps(details)}
    pods = [pod("a", *asks, metadata={"annotations": annotations})]
    served = []
    for ask in (ask for ask in asks if ask.uuids):
        [pending] = plugin.list_candidates(pods, MODEL, len(ask.uuids), kubelet("a", served=served), [])
        env = plugin.plan_allocation(pending, TEMPLATE_NODE, allows_templates=True).env
        assert env["ASCEND_VISIBLE_DEVICES"] == ",".join(uuid[1] for uuid in ask.uuids)
        assert env.get("ASCEND_VNPU_SPECS", "") == ask.template
        served.append(f"a/{pending.container.name}")
    assert plugin.list_candidates(pods, MODEL, 1, kubelet("a", served=served), []) == []


def test_annotation_with_an_odd_value_is_refused_or_gives_the_chip_that_it_names():
    chance = random.Random(1)
    served = 0
    for _ in range(CASES):
        uuid = chance.choice(["U0", "U1"])
        fields = [uuid, "Ascend910B3", 16384, 0]
        details = [{"UUID": uuid, "temp": TEMPLATES[0], "memory": 16384, "unknown": 1}]
        if chance.random() < 0.6:
            spoil(chance.choice([fields, details]), chance)
        annotations = {
            "hami.io/Ascend910B3-devices-allocated": ",".join(map(str, fields)) + ":;",
            "huawei.com/Ascend910B3": json.dumps(details),
        }
        try:
            env = plan(pod("a", Ask(["U2"]), metadata={"annotations": annotations}), TEMPLATE_NODE).env
        except plugin.AllocationError:
            continue
        served += 1
        assert env == {"ASCEND_VISIBLE_DEVICES": uuid[1], "ASCEND_VNPU_SPECS": details[0]["temp"]}
    assert served > CASES / 2


def test_container_gets_a_whole_chip_only_if_a_whole_chip_was_assigned():
    """For every scheduler, mode, size and kind of node."""
    sizes = [{}, {"template": TEMPLATES[0]}, {"quota_mib": 4096}, {"quota_mib": 65535}, {"quota_mib": 65536}]
    modes = ["", "hami-core", "hamiCore", "template", "enpu", " UBS-virt", "other"]
    nodes = [TEMPLATE_NODE, SOFT_NODE]
    outcomes = Counter()
    for hami, mode, size, cores, uuids, node in itertools.product(
        ["2.9", "2.10", "2.11"], modes, sizes, [0, 30], [["U0"], ["U0", "U1"]], nodes
    ):
        ask = Ask(uuids, cores=cores, **size)
        assigned_mib = 16384 if ask.template else ask.quota_mib or 65536
        mode_patch = {"annotations": {"huawei.com/vnpu-mode": mode or None}}
        try:
            env = plan(pod("a", ask, hami=hami, metadata=mode_patch), node).env
        except plugin.AllocationError as error:
            assert error.outcome.value == "unsupported"
            outcomes["refused"] += 1
            continue
        assert mode not in ("enpu", " UBS-virt")
        if "NPU_MEM_QUOTA" in env:
            assert (node, env["NPU_MEM_QUOTA"], env.get("NPU_PRIORITY", "0")) == (
                SOFT_NODE,
                str(assigned_mib),
                str(cores),
            )
            outcomes["soft"] += 1
        elif "ASCEND_VNPU_SPECS" in env:
            assert (env["ASCEND_VNPU_SPECS"], len(uuids)) == (ask.template, 1)
            outcomes["template"] += 1
        else:
            assert (assigned_mib, cores) == (65536, 0)
            outcomes["whole"] += 1
    assert min(outcomes[kind] for kind in ("refused", "soft", "template", "whole")) > 40


@given(st.sampled_from([2, 4, 8]), st.sets(st.integers(0, 15), min_size=1), st.data())
def test_no_group_is_split_while_a_whole_one_would_do(group_size, free_chips, data):
    size = data.draw(st.integers(1, len(free_chips)))
    groups = {f"npu-{n}": n // group_size for n in range(16)}
    available = [f"npu-{n}" for n in free_chips]
    chosen = plugin.prefer_close_devices(groups, available, [], size)
    assert len(set(chosen) & set(available)) == len(chosen) == size

    free = Counter(groups[device_id] for device_id in available)
    used = {groups[device_id] for device_id in chosen}
    assert sum(count for _, count in free.most_common(len(used) - 1)) < size  # fewer groups would not have done
    if len(used) == 1:  # and it is the fullest one that has room
        assert free[used.pop()] == min(count for count in free.values() if count >= size)


@given(st.sets(st.integers(0, 7), min_size=2), st.data())
def test_required_device_is_kept_and_joined_by_its_neighbor(free_chips, data):
    required = data.draw(st.sampled_from(sorted(free_chips)))
    groups = {str(n): n // 2 for n in range(8)}
    first, second = plugin.prefer_close_devices(groups, [str(n) for n in free_chips], [str(required)], 2)
    neighbor = required ^ 1
    assert int(first) == required
    assert int(second) in ({neighbor} if neighbor in free_chips else free_chips - {required})


class World:
    """Pods and vNPUs as the runtime makes them. The API server learns of a container's state late."""

    def __init__(self, chance):
        self.chance = chance
        self.pods = {}
        self.vnpus = {}
        self.count = 0

    def start(self, name):
        state = self.pods[name]
        number = int(state["ask"].uuids[0][1])
        vnpu_id = min(set(range(100 + 16 * number, 200 + 16 * number)) - {vnpu.vnpu_id for vnpu in self.vnpus})
        self.vnpus[plugin.Vnpu(chip(number), vnpu_id, state["ask"].template, unbound=True)] = name
        state["real"] = "running"

    def end(self, name, real):
        for vnpu in [vnpu for vnpu, owner in self.vnpus.items() if owner == name]:
            del self.vnpus[vnpu]
            if self.chance.random() < 0.5:  # the post-stop hook failed
                self.vnpus[vnpu] = None
        self.pods[name]["real"] = real

    def step(self):
        name = self.chance.choice([None, *self.pods])
        if name is None:
            self.count += 1
            uuid = self.chance.choice(["U0", "U1"])
            ask = Ask([uuid], self.chance.choice(TEMPLATES), init=self.chance.random() < 0.3)
            real = self.chance.choice(["ContainerCreating", "ImagePullBackOff"])
            self.pods[f"p-{self.count}"] = {"ask": ask, "real": real, "restarts": 0, "shown": None}
        elif self.chance.random() < 0.25:
            self.end(name, "")
            del self.pods[name]
        elif self.pods[name]["real"] == "running" and self.chance.random() < 0.25:
            self.pods[name]["force-deleted"] = True
        elif "force-deleted" in self.pods[name]:
            self.end(name, "")
            del self.pods[name]
        elif self.pods[name]["real"] == "running":
            self.end(name, "CrashLoopBackOff")
        else:
            self.pods[name]["restarts"] += self.pods[name]["real"] == "CrashLoopBackOff"
            self.start(name)

    def sync(self):
        for state in self.pods.values():
            shown = {"running": {}} if state["real"] == "running" else {"waiting": {"reason": state["real"]}}
            state["shown"] = [{"name": "c0", "state": shown, "restartCount": state["restarts"]}]

    def listed(self):
        for name, state in self.pods.items():
            statuses = {"initContainerStatuses" if state["ask"].init else "containerStatuses": state["shown"]}
            if "force-deleted" not in state:
                yield pod(name, state["ask"], Ask([]), status=statuses)


@given(st.integers())
def test_clean_up_destroys_no_owned_vnpu_and_every_unambiguous_leak_however_stale_the_statuses(seed):
    world = World(random.Random(seed))
    for _ in range(14):
        for _ in range(world.chance.randrange(5)):
            world.step()
        if world.chance.random() < 0.3:
            world.sync()
        running = [name for name, state in world.pods.items() if state["real"] == "running"]
        owners = plugin.list_possible_owners(list(world.listed()), plugin.NodeRecords([], running), TEMPLATE_NODE)
        for leak in plugin.list_leaks(list(world.vnpus), owners):
            assert world.vnpus.pop(leak) is None
        if not any("force-deleted" in state for state in world.pods.values()):
            asked = {(state["ask"].uuids[0], state["ask"].template) for state in world.pods.values()}
            assert {(vnpu.chip.uuid, vnpu.template) for vnpu in world.vnpus} <= asked
