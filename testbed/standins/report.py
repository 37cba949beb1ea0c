"""Loads the report of --trial as a simulated node, so that a report from real hardware becomes a test.

What is loaded: the chips and their readings, calls that fail or hang, vNPUs, device-share and the driver's version.
A call that never returned is loaded as one that hangs. After a crash, that is each call that was under way.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from testbed.standins.driver import Chip, Driver, make_chip

START_ROW = re.compile(r"^calling (dcmi\w+)\((.*?)\)$", re.MULTILINE)  # a report of 0.3.0 has none
END_ROW = re.compile(r"^(dcmi\w+)\((.*?)\) (.*)$", re.MULTILINE)
RESULT = re.compile(r"returned (-?\d+) in [\d.]+ ms: (\[.*\])")
VNPU = 52
SHARE = 0x8001

# The simulated driver's names for the library's calls.
DRIVER_CALLS = {
    "dcmi_get_driver_version": "version",
    "dcmi_get_card_list": "list",
    "dcmi_get_multi_die_policy": "die_policy",
    "dcmiv2_get_driver_version": "version",
    "dcmiv2_get_device_list": "list",
}
CHIP_CALLS = {
    "dcmi_get_device_chip_info": "chip_info",
    "dcmi_get_device_chip_info_v2": "chip_info_v2",
    "dcmi_get_device_die_v2": "die",
    "dcmi_get_device_pcie_info_v2": "pcie",
    "dcmi_get_product_type": "product",
    "dcmi_get_device_health": "health",
    "dcmi_get_device_errorcode_v2": "errorcode",
    "dcmi_get_device_hbm_info": "hbm",
    "dcmi_get_device_memory_info_v3": "ddr",
    "dcmi_get_device_utilization_rate": "utilization",
    "dcmi_get_device_temperature": "temperature",
    "dcmi_get_device_power_info": "power",
    "dcmi_mcu_get_power_info": "power",
    "dcmi_get_device_info": "vnpu",  # or "share", by its command
    "dcmiv2_get_device_chip_info": "chip_info",
    "dcmiv2_get_device_die_id": "die",
    "dcmiv2_get_device_pcie_info": "pcie",
    "dcmiv2_get_device_health": "health",
    "dcmiv2_get_device_error_code_list": "errorcode",
    "dcmiv2_get_device_hbm_info": "hbm",
    "dcmiv2_get_device_utilization_rate": "utilization",
    "dcmiv2_get_device_temperature": "temperature",
    "dcmiv2_get_device_power_info": "power",
}


def pad(numbers: Sequence[int], length: int) -> list[int]:
    """The report leaves out an array's trailing zeros."""
    return [*numbers, *[0] * length][:length]


def format_pcie(info: dict[str, int]) -> str:
    return "{domain:04x}:{bdf_busid:02x}:{bdf_deviceid:02x}.{bdf_funcid:x}".format(**info)


# The keys of make_chip that the values of each call give.
READINGS: dict[str, Callable[..., Chip]] = {
    "chip_info": lambda info: {"name": info["chip_name"]},
    "chip_info_v2": lambda info: {"name": info["chip_name"]},
    "die": lambda die: {"uuid": "-".join(f"{word:08X}" for word in pad(die["soc_die"], 5))},
    "pcie": lambda info: {"pcie": format_pcie(info)},
    "product": lambda product: {"product": product},
    "health": lambda health: {"health": health},
    "errorcode": lambda count, codes: {"codes": " ".join(f"{code:08X}" for code in pad(codes, count))},
    "hbm": lambda hbm: {"hbm_mib": hbm["memory_size"], "used_mib": hbm["memory_usage"]},
    "ddr": lambda ddr: {"ddr_mib": ddr["memory_size"], "used_mib": ddr["memory_size"] - ddr["memory_available"]},
    "utilization": lambda percent: {"utilization": percent},
    "temperature": lambda celsius: {"celsius": celsius},
    "power": lambda deciwatts: {"deciwatts": deciwatts},
}


@dataclass(frozen=True)
class Call:
    """A call to the driver, as the report has it."""

    name: str
    arguments: tuple[int, ...]
    code: int | None  # None if it has not returned
    values: list[Any]


@dataclass(frozen=True)
class Place:
    """Where the driver lists a chip."""

    card: int
    device: int
    logic_id: int
    physical_id: int


def parse_arguments(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text)))


def parse_calls(report: str) -> list[Call]:
    """Chips are asked at the same time, so other rows may stand between a call's start and its end."""
    calls = []
    under_way = Counter(START_ROW.findall(report))
    for name, arguments, end in END_ROW.findall(report):
        result = RESULT.fullmatch(end)
        if result:
            calls.append(Call(name, parse_arguments(arguments), int(result[1]), json.loads(result[2])))
        elif end.startswith("has not returned"):
            calls.append(Call(name, parse_arguments(arguments), None, []))
        under_way[name, arguments] -= 1
    return calls + [Call(name, parse_arguments(arguments), None, []) for name, arguments in under_way.elements()]


def collect_values(calls: Sequence[Call], name: str) -> dict[tuple[int, ...], list[Any]]:
    """Of the calls of this name that worked, by their arguments."""
    return {call.arguments: call.values for call in calls if call.name == name and call.code == 0}


def list_places(calls: Sequence[Call]) -> list[Place]:
    places = []
    physical_ids = collect_values(calls, "dcmi_get_device_phyid_from_logicid")
    physical_ids |= collect_values(calls, "dcmiv2_get_chip_phy_id_by_dev_id")
    for (card, device), (logic_id,) in collect_values(calls, "dcmi_get_device_logic_id").items():
        if (logic_id,) in physical_ids:
            places.append(Place(card, device, logic_id, physical_ids[logic_id,][0]))
    for (logic_id,), (slot, device) in collect_values(calls, "dcmiv2_get_slot_id_and_chip_id_by_dev_id").items():
        places.append(Place(slot, device, logic_id, physical_ids[logic_id,][0]))
    return places


def list_chip_calls(calls: Sequence[Call], place: Place) -> list[tuple[str, Call]]:
    """The calls on this chip, each with the simulated driver's name for it."""
    named = []
    for call in calls:
        address = (place.logic_id,) if call.name.startswith("dcmiv2") else (place.card, place.device)
        if call.name == "dcmi_mcu_get_power_info":
            address = (place.card,)
        if call.name in CHIP_CALLS and call.arguments[: len(address)] == address:
            named.append(("share" if call.arguments[2:3] == (SHARE,) else CHIP_CALLS[call.name], call))
    return named


def describe_failures(named_calls: Sequence[tuple[str, Call]]) -> dict[str, object]:
    hung = [name for name, call in named_calls if call.code is None]
    return {"hang": " ".join(hung), **{f"fail_{name}": call.code for name, call in named_calls if call.code}}


def describe_chip(calls: Sequence[Call], place: Place) -> Chip:
    named_calls = list_chip_calls(calls, place)
    chip = describe_failures(named_calls)
    for name, call in named_calls:
        if call.code == 0 and name in READINGS:
            chip |= READINGS[name](*call.values)
    if "uuid" in chip and named_calls[0][1].name.startswith("dcmiv2"):
        chip["uuid"] = f"DDIE-{str(chip['uuid']).lower()}"
    return chip


def count_listed_chips(calls: Sequence[Call], places: Sequence[Place]) -> int:
    """With those that are down: a whole card of them is listed as -1, and a single die has logic ID 0."""
    chips_per_card = max(place.device for place in places) + 1
    cards = [card for _, cards in collect_values(calls, "dcmi_get_card_list").values() for card in cards]
    return max(len(places) + chips_per_card * cards.count(-1), max(place.logic_id for place in places) + 1)


def build_chips(calls: Sequence[Call], places: Sequence[Place]) -> list[Chip]:
    """A chip that is down tells nothing about itself, so it gets the next physical ID and its neighbours' name."""
    by_logic_id = {place.logic_id: place for place in reversed(places)}
    described = {logic_id: describe_chip(calls, place) for logic_id, place in by_logic_id.items()}
    default_name = "Ascend950DT" if collect_values(calls, "dcmiv2_init") else "910B3"
    name = next((chip["name"] for chip in described.values() if "name" in chip), default_name)
    chips = []
    physical_id = -1
    for logic_id in range(count_listed_chips(calls, places)):
        place = by_logic_id.get(logic_id)
        physical_id = place.physical_id if place else physical_id + 1
        card, device = (place.card, place.device) if place else (physical_id, 0)
        if name == "Ascend910":  # a die that is down changes the place of the other one
            card, device = divmod(physical_id, 2)
        chips.append(make_chip(name, physical_id, card, device) | described.get(logic_id, {"down": 1}))
    return chips


def load_report(driver: Driver, report: str) -> None:
    """Replace the driver's chips and settings with those of the report."""
    calls = parse_calls(report)
    places = list_places(calls)
    if not places:
        raise ValueError("the report has no driver call that lists a chip")
    driver.plug_in(build_chips(calls, places))

    driver_calls = [(DRIVER_CALLS[call.name], call) for call in calls if call.name in DRIVER_CALLS]
    settings = describe_failures(driver_calls)
    values = defaultdict(lambda: "", {name: call.values[0] for name, call in driver_calls if call.code == 0})
    has_lone_die = len({place.logic_id for place in places}) < len(places)
    driver.set_driver(**settings, version=values["version"], single_die=int(has_lone_die or values["die_policy"] == 1))

    for place in places:
        for name, call in list_chip_calls(calls, place):
            if call.code == 0 and name == "share" and call.values[0] == 1:
                driver.turn_share_on(place.physical_id)
            elif call.code == 0 and call.arguments[2:4] == (VNPU, 0):
                info = call.values[0]["query_info"]
                driver.create_vnpu(
                    place.physical_id, info["name"], info["is_container_used"], call.values[0]["vdev_id"]
                )
