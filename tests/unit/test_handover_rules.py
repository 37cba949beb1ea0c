"""When a plugin registers, stands by or leaves, and when another plugin's chip would look free."""

import pytest

import ascend_device_plugin as plugin
from tests.helpers import chip, load_config, snapshot_of


@pytest.mark.parametrize(
    ("phase", "facts", "expected"),
    [
        ("WAITING", "", "REGISTERING"),
        ("WAITING", "has_recent_peer", "WAITING"),
        ("WAITING", "has_peer has_recent_peer is_displaced has_api_access", "REGISTERING"),
        ("WAITING", "has_peer should_stop", "STOPPED"),
        ("REGISTERING", "", "REGISTERING"),
        ("REGISTERING", "has_peer is_displaced", "STANDING_BY"),
        ("SERVING", "is_registered has_peer", "SERVING"),
        ("SERVING", "", "REGISTERING"),
        ("SERVING", "is_registered has_peer is_displaced", "STANDING_BY"),
        ("SERVING", "is_registered has_conflict", "CONFLICT"),
        ("SERVING", "is_registered should_stop", "STOPPED"),
        ("SERVING", "is_registered has_peer should_stop", "SERVING"),
        ("STANDING_BY", "has_peer is_displaced should_stop", "STANDING_BY"),
        ("STANDING_BY", "has_peer is_displaced should_stop is_quiet", "STOPPED"),
        ("STANDING_BY", "has_peer is_displaced is_quiet", "STANDING_BY"),
        ("STANDING_BY", "is_registered", "REGISTERING"),
        ("CONFLICT", "has_conflict has_api_access", "CONFLICT"),
        ("CONFLICT", "has_recent_peer", "WAITING"),
        ("CONFLICT", "", "REGISTERING"),
    ],
)
def test_table_of_the_hand_over(phase, facts, expected):
    observed = plugin.Observed(**dict.fromkeys(facts.split(), True))
    assert plugin.next_phase(plugin.Phase[phase], observed).name == expected


@pytest.mark.parametrize(
    ("resource", "device_id", "looks_free"),
    [("huawei.com/Ascend910", "Ascend910-0", False), ("huawei.com/ascend-1980", "ascend-1980-0", True)],
)
def test_chip_that_is_held_under_another_standalone_name_would_look_free(resource, device_id, looks_free):
    snapshot = snapshot_of([chip(0)], load_config(standalone=True))
    assert plugin.would_look_free(resource, [device_id], snapshot) == looks_free
