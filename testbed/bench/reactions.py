"""The part of `make bench` that times how soon the plugin reacts to each fault. Each figure is the worst trial."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from testbed.bench.table import MEASURED, Table
from testbed.standins.apiserver import Fault
from testbed.standins.kubelet import AdmissionError
from testbed.standins.process import until
from testbed.standins.rig import Rig
from testbed.standins.scheduler import LOCK, format_lock

HEALTHY = ({"Healthy"}, True, 4)
UNHEALTHY = ({"Unhealthy"}, False, 0)
FAULT = "A chip fails, until it is unhealthy"
FAULT_BESIDE_HANGS = "A chip fails while other chips hang, until it is unhealthy"
TARGETS = {FAULT: "2 s", FAULT_BESIDE_HANGS: "2 s"}
Reaction = tuple[str, list[float]]  # the figure and its trials, in seconds


def time_until(cause: Callable[[], object], effect: Callable[[], object], every: float = 0.005) -> float:
    started = time.monotonic()
    cause()
    until(effect, 120, every=every)
    return time.monotonic() - started


def time_chip_faults(rig: Rig) -> list[Reaction]:
    chance = random.Random(1)

    def time_chip(physical_id: int, healthy: bool, **change: object) -> float:
        time.sleep(chance.random())  # any phase of the poll
        offer = HEALTHY if healthy else UNHEALTHY
        return time_until(partial(rig.driver.set, physical_id, **change), lambda: rig.offer(physical_id) == offer)

    plugin = rig.start_with_metrics()
    faults: list[dict[str, int]] = [{"health": 2}, {"health": 0xFFFFFFFF}, {"fail_health": -8010}]
    failed = [time_chip(n, False, **faults[n % 3]) for n in range(8)]
    recovered = [time_chip(n, True, health=0, fail_health=0) for n in range(8)]
    hung = [time_chip(n, False, hang="all") for n in range(2)]
    failed_beside_hung = [time_chip(n, False, health=2) for n in range(2, 5)]
    return [
        (FAULT, failed),
        (FAULT_BESIDE_HANGS, failed_beside_hung),
        ("A chip recovers, until it is offered", recovered),
        ("A driver call hangs, until its chip is unhealthy", hung),
        ("SIGTERM while a driver call hangs, until the exit", [time_until(plugin.stop, lambda: plugin.wait() == 0)]),
    ]


def time_late_chip(rig: Rig) -> list[Reaction]:
    """The daemon exits, and is started again at once, as a kubelet does the first time."""

    def add_chip_and_restart() -> None:
        rig.driver.set(7, absent=0)
        plugin.popen.wait(120)
        rig.launch_plugin()

    rig.driver.set(7, absent=1)
    plugin = rig.start_plugin()
    time.sleep(1)
    seconds = time_until(add_chip_and_restart, lambda: rig.offer(7) == HEALTHY, every=0.05)
    return [("The kernel gets a chip, until it is offered", [seconds])]


def time_kubelet_restarts(rig: Rig) -> list[Reaction]:
    chance = random.Random(1)
    rig.start_plugin()
    trials = []
    for _ in range(10):
        rig.kubelet.stop()
        time.sleep(3 * chance.random())
        time_until(rig.kubelet.start, lambda: rig.kubelet.devices)
        trials.append(rig.kubelet.listed_at - rig.kubelet.started_at)
    return [("The kubelet restarts, until it has the devices", trials)]


def time_api_outage(rig: Rig) -> list[Reaction]:
    rig.start_plugin()
    rig.api.stop()
    rig.driver.set(5, health=2)
    time.sleep(20)
    reported = time_until(rig.api.start, lambda: rig.offer(5)[2] == 0)
    time.sleep(0.5)  # just after a report is the worst time for a stale lock
    released = time_until(partial(rig.annotate_node, {LOCK: format_lock("gone")}), lambda: not rig.lock(), every=0.05)
    return [
        ("The API server is back after 20 s, until the report is current", [reported]),
        ("A stale node lock appears, until it is released", [released]),
    ]


def time_hung_allocate(rig: Rig) -> list[Reaction]:
    rig.start_plugin()
    pod = rig.assign("job", rig.ask(7))
    started = time.monotonic()
    rig.api.faults.append(Fault(times=float("inf"), delay=60))
    with suppress(AdmissionError):
        rig.admit(pod)
    return [("The API server hangs in Allocate, until the kubelet is free", [time.monotonic() - started])]


def run_on_own_node(story: Callable[[Rig], list[Reaction]]) -> list[Reaction]:
    with Rig() as rig:
        return story(rig)


def time_reactions(table: Table) -> None:
    """The stories mostly wait, so they run side by side."""
    stories = [time_chip_faults, time_late_chip, time_kubelet_restarts, time_api_outage, time_hung_allocate]
    with ThreadPoolExecutor(len(stories)) as pool:
        for reactions in pool.map(run_on_own_node, stories):
            for figure, trials in reactions:
                table.add_row(figure, " s", TARGETS.get(figure, ""))[MEASURED].append(max(trials))
