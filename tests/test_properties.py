"""Seeded property-based tests of the parsers and of the vNPU sweep."""

import json
import random
import re
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import ascend_device_plugin as plugin
from testbed.scheduler import Ask
from tests.helpers import MODEL, chip, load_config, pod, view_of

TEMPLATES = ["vir05_1c_16g", "vir10_3c_32g"]
KEYS = ["configs", "chipName", "commonWord", "resourceName", "memoryAllocatable", "templates", "memory", "temp", "core"]
KEYS += ["hamiVnpuCore", "name", "vDeviceCount", "filterDevices", "index", "uuid", "deviceCoreScaling", "UUID"]
SMALL_CONFIG = "vnpus: [{chipName: X, commonWord: W, resourceName: a.io/W, memoryAllocatable: 1}]"
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.just("npu-node-a")
TREES = st.recursive(SCALARS, lambda t: st.lists(t, max_size=3) | st.dictionaries(st.sampled_from(KEYS), t, max_size=4))
UUIDS = st.lists(st.sampled_from(["U0", "U1", "U2"]), unique=True)
ASKS = st.tuples(UUIDS, st.sampled_from(["", *TEMPLATES])).map(lambda fields: Ask(*fields))


@given(TREES, TREES, st.text("[]{}:,-&*!|>'\"#? \n\tab1\0", max_size=30))
def test_any_config_is_accepted_or_refused_in_one_line(vnpus, nodes, noise):
    for texts in [(yaml.dump({"vnpus": vnpus}), ""), (SMALL_CONFIG, yaml.dump({"nodes": nodes})), (noise, "")]:
        try:
            assert load_config(*texts).models
        except plugin.PluginError as error:
            assert re.fullmatch(r"(devices|nodes)\.yaml: .+", str(error))


@given(st.integers(1, 1000), st.integers(1, 2**20), st.randoms(use_true_random=False))
def test_spelling_does_not_change_a_config(slots, smallest, chance):
    def spell(key, value):
        forms = [value, f'"{value}"', *([hex(value), f"{value}.0", f"{value:_}"] if isinstance(value, int) else [])]
        return f"{chance.choice([key, key.lower(), key.upper()])}: {chance.choice(forms)}"

    fields = {"chipName": "X", "commonWord": "W", "resourceName": "a.io/W", "memoryAllocatable": slots * smallest}
    sizes = chance.sample([smallest, smallest + 1, 2 * smallest], 3)
    parts = [spell(*field) for field in fields.items()]
    parts.append(f"templates: [{', '.join('{' + spell('memory', size) + '}' for size in sizes)}]")
    chance.shuffle(parts)
    shape = chance.choice(["vnpus: [{%s}]", "vnpus:\n  configs:\n  - {%s}"])
    model = load_config(shape % ", ".join(parts)).models[0]
    assert (model.memory_mib, model.slots) == (slots * smallest, slots)


@given(st.lists(ASKS, max_size=5), st.sampled_from(["", ";", ",,0,0:;"]))
def test_each_container_gets_its_own_booking_however_empty_slots_are_written(asks, empty_slot):
    slots = [
        "".join(f"{uuid},Ascend910B3,1,0:" for uuid in ask.uuids) + ";" if ask.uuids else empty_slot for ask in asks
    ]
    details = []
    for ask in asks:
        details += [{"UUID": uuid, "temp": ask.template} for uuid in ask.uuids]
        details += [{"temp": "vir01"}] if not ask.uuids and "," in empty_slot else []
    annotations = {f"hami.io/Ascend910B3-devices-{kind}": "".join(slots) for kind in ("allocated", "to-allocate")}
    annotations["huawei.com/Ascend910B3"] = json.dumps(details)
    view = view_of([chip(n) for n in range(3)])
    for ask in (ask for ask in asks if ask.uuids):
        turn = plugin.find_turn([pod("a", *asks, metadata={"annotations": annotations})], None, MODEL, len(ask.uuids))
        grant, changes = plugin.plan_allocation(turn, view, False)
        assert grant.env["ASCEND_VISIBLE_DEVICES"] == ",".join(uuid[1] for uuid in ask.uuids)
        assert grant.env.get("ASCEND_VNPU_SPECS", "") == ask.template
        annotations |= changes
    with pytest.raises(plugin.Refusal):
        plugin.find_turn([pod("a", *asks, metadata={"annotations": annotations})], None, MODEL, 1)


@given(st.text("U0,:;1Ascend9B3", max_size=30) | st.just("U0,Ascend910B3,1,0:;"), TREES)
def test_any_annotation_is_refused_or_grants_the_chip_that_it_names(slots, tree):
    for details in (tree, [{"UUID": "U0", **tree}] if isinstance(tree, dict) else [tree]):
        annotations = {"hami.io/Ascend910B3-devices-allocated": slots, "huawei.com/Ascend910B3": json.dumps(details)}
        turn = plugin.Turn(pod("a", Ask(["U1"]), metadata={"annotations": annotations}), 0)
        with suppress(plugin.Refusal):
            assert plugin.plan_allocation(turn, view_of([chip(0), chip(1)]), False)[0].physical_ids == (0,)
            assert "U0,Ascend910B3," in slots


class World:
    """Pods and vNPUs as the runtime makes them. The API server learns of a container's state late."""

    def __init__(self, chance):
        self.chance, self.pods, self.vnpus, self.count = chance, {}, {}, 0

    def start(self, name):
        state = self.pods[name]
        number = int(state["ask"].uuids[0][1])
        vnpu_id = min(set(range(100 + 16 * number, 200 + 16 * number)) - {v.vnpu_id for v in self.vnpus})
        self.vnpus[plugin.Vnpu(chip(number), vnpu_id, state["ask"].template, False)] = name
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
            ask = Ask(
                [self.chance.choice(["U0", "U1"])], self.chance.choice(TEMPLATES), init=self.chance.random() < 0.3
            )
            real = self.chance.choice(["ContainerCreating", "ImagePullBackOff"])
            self.pods[f"p{self.count}"] = {"ask": ask, "real": real, "restarts": 0, "shown": None}
        elif self.chance.random() < 0.25:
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
            yield pod(name, state["ask"], Ask([]), status=statuses)


@given(st.integers())
def test_sweeps_destroy_no_owned_vnpu_and_every_unambiguous_leak(seed):
    world, suspects = World(random.Random(seed)), set()
    for moves in [world.chance.randrange(3) for _ in range(12)] + [0, 0]:
        # Between two sweeps the API server catches up at least once, but it may be behind at either.
        for _ in range(moves):
            world.step()
        world.sync()
        for _ in range(moves):
            world.step()
        leaks, _ = plugin.find_leaks(list(world.vnpus), list(world.listed()), {}, MODEL)
        for vnpu, _ in leaks & suspects:
            assert world.vnpus.pop(vnpu) is None
        suspects = leaks - suspects
    live = [state["ask"] for state in world.pods.values() if state["real"] in ("running", "ContainerCreating")]
    assert {(v.chip.uuid, v.template) for v in world.vnpus} <= {(ask.uuids[0], ask.template) for ask in live}
