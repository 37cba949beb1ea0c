"""--ignore_fault_codes: a chip whose fault codes are all listed stays in service."""

import pytest

from testbed.standins.driver import make_chip
from testbed.standins.process import until
from tests.checking import find_row, list_findings, run_check
from tests.helpers import HEALTHY, UNHEALTHY

FAULT = "ascend_device_plugin_chip_fault"
PORT_DOWN = "81078603"
# The codes of severity 1 for which Huawei's own plugin keeps a 910B in service.
HARMLESS_CODES = (
    "4C1F8608 80A18005 80B78005 80CD8003 80D38009 80DD8008 80E00209 80E18400 80E18405 80E21007 80E38003 "
    "81078603 81078605 81078607 819B800D 819B8605 81AD8605 8C1F8608 8C1F860A 8C1F860B 8C2FA001"
)
STANDING_CODE = "80E3A203"


def test_only_a_fault_whose_codes_are_all_ignored_leaves_a_chip_in_service(rig):
    rig.start_with_metrics()
    rig.driver.set(0, health=1, codes=PORT_DOWN)
    rig.driver.set(1, health=1, codes=HARMLESS_CODES)
    rig.driver.set(2, health=0, codes="80818200")  # severity 0 leaves the health at 0
    rig.driver.set(3, health=1, codes=f"{PORT_DOWN} 80E01801")
    rig.driver.set(4, health=1)
    rig.driver.set(5, health=2, codes="80E01801")
    rig.driver.set(6, health=1, codes=PORT_DOWN, fail_errorcode=-8010)
    until(lambda: [len(rig.scrape(FAULT, id=n)) for n in range(7)] == [1, 21, 1, 2, 0, 1, 0])
    until(lambda: [rig.offer(n) for n in range(8)] == [HEALTHY] * 3 + [UNHEALTHY] * 4 + [HEALTHY])
    assert rig.scrape(FAULT, id=0, device_uuid=rig.driver.uuid(0), code="0x81078603") == [1]
    assert rig.run_pod("job", rig.ask(0, 1)) == [{"ASCEND_VISIBLE_DEVICES": "0,1"}]
    assert not any(rig.driver.uuid(n) in event for n in range(3) for event in rig.events("ChipFenced"))
    rig.driver.set(0, health=0, codes="")
    until(lambda: not rig.scrape(FAULT, id=0))


@pytest.mark.parametrize(
    ("codes", "offers"),
    [("", [UNHEALTHY] * 3), ("0x80e01801, 80CB8009", [UNHEALTHY, HEALTHY, HEALTHY])],
    ids=["none", "others"],
)
def test_flag_replaces_the_ignored_codes(rig, codes, offers):
    for physical_id, code in enumerate([PORT_DOWN, "80E01801", "80CB8009"]):
        rig.driver.set(physical_id, health=1, codes=code)
    rig.start_plugin(f"--ignore_fault_codes={codes}")
    until(lambda: [rig.offer(n) for n in range(3)] == offers)


def test_ignored_code_that_is_not_hex_is_refused_at_start(rig):
    process = rig.launch_plugin("--ignore_fault_codes=81078603,port")
    assert process.wait() != 0
    assert "ignore_fault_codes" in process.log()


def test_check_shows_an_ignored_code_without_failing(rig):
    rig.driver.set(0, health=1, codes=PORT_DOWN)
    rig.start_plugin()
    output = run_check(rig, 0)
    assert " healthy " in find_row(output, rig.driver.uuid(0))
    assert "0x81078603" in output
    assert list_findings(output, "fail") == []


@pytest.mark.parametrize("milliseconds", [500, 3000])
def test_ignored_fault_code_that_is_slow_to_read_leaves_the_chip_healthy(rig, milliseconds):
    daemon = rig.start_plugin()
    rig.driver.set(0, health=1, codes=PORT_DOWN, slow_errorcode=milliseconds)
    daemon.wait_for_log("chip 0 .* stays in service")
    assert (rig.offer(0), "unhealthy" in daemon.log()) == (HEALTHY, False)


def list_healthy(make_rig, states, *flags):
    """The names of the states in which a 310B4 is offered."""
    rig = make_rig([make_chip("310B4", n, n, **state) for n, state in enumerate(states.values())])
    rig.start_plugin("--standalone", *flags)
    assert len(rig.kubelet.devices) == len(states)
    return [name for n, name in enumerate(states) if f"Ascend310-{n}" in rig.kubelet.healthy()]


def test_chip_with_only_listed_codes_is_healthy_at_any_level(make_rig):
    healthy = {
        "minor": {"health": 1, "codes": STANDING_CODE},
        "major": {"health": 2, "codes": STANDING_CODE},
        "critical": {"health": 3, "codes": f"{STANDING_CODE} 80E01801"},
    }
    unhealthy = {
        "one code more": {"health": 2, "codes": f"{STANDING_CODE} 80E18402"},
        "no code": {"health": 2},
        "codes cannot be read": {"health": 2, "codes": STANDING_CODE, "fail_errorcode": -8005},
        "health cannot be read": {"codes": STANDING_CODE, "fail_health": -8005},
        "lost": {"health": 0xFFFFFFFF, "codes": STANDING_CODE},
    }
    flag = f"--ignore_fault_codes={STANDING_CODE},80E01801"
    assert list_healthy(make_rig, healthy | unhealthy, flag) == list(healthy)


def test_standing_code_of_the_310b4_is_not_ignored_by_default(make_rig):
    assert list_healthy(make_rig, {"sound": {}, "major": {"health": 2, "codes": STANDING_CODE}}) == ["sound"]


def test_scheduler_and_check_agree_that_a_chip_with_a_listed_major_code_is_healthy(rig):
    flag = f"--ignore_fault_codes={STANDING_CODE}"
    rig.driver.set(0, health=2, codes=STANDING_CODE)
    rig.start_plugin(flag)
    assert rig.offer(0) == ({"Healthy"}, True, 4)
    assert list_findings(run_check(rig, 0, flags=[flag]), "fail") == []
