"""Chips that belong together: the dies of a 910C module, and the rings of a 910B."""

import pytest

from testbed.standins.driver import PRESETS
from testbed.standins.process import until
from tests.helpers import BOTH_MODES, stays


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
