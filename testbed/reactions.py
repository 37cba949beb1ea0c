"""The second half of `make bench`: how soon the plugin reacts to each fault, on the simulated node."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from testbed.apiserver import Fault
from testbed.kubelet import AdmissionError
from testbed.process import until
from testbed.rig import Rig
from testbed.scheduler import LOCK, format_lock

HEALTHY = ({"Healthy"}, True, 4)
UNHEALTHY = ({"Unhealthy"}, False, 0)
SEARCHES_WHILE_BACKING_OFF = 4  # after 5, 10, 20 and 40 s


def time_until(cause: Callable[[], object], effect: Callable[[], object], every: float = 0.005) -> float:
    started = time.monotonic()
    cause()
    until(effect, 120, every=every)
    return time.monotonic() - started


def show(figure: str, seconds: list[float], limit: float) -> None:
    print(f"{figure}: worst of {len(seconds)} is {max(seconds):.2f} s (limit {limit:g} s)")


def time_hung_allocate(rig: Rig) -> float:
    pod = rig.assign("job", rig.ask(7))
    started = time.monotonic()
    rig.api.faults.append(Fault(times=float("inf"), delay=60))
    with suppress(AdmissionError):
        rig.admit(pod)
    rig.api.faults.clear()
    return time.monotonic() - started


def time_late_chip() -> float:
    """The worst time: the plugin's searches have backed off to their longest wait, and one has just begun."""
    with Rig() as rig:
        rig.driver.set(7, absent=1)
        rig.start_plugin()
        until(lambda: len(rig.driver.init_pids()) > SEARCHES_WHILE_BACKING_OFF, 300, every=0.2)
        return time_until(partial(rig.driver.set, 7, absent=0), lambda: rig.offer(7) == HEALTHY, every=0.2)


def time_faults() -> None:
    chance = random.Random(1)
    with Rig() as rig:
        plugin = rig.start_with_metrics()

        def time_chip(physical_id: int, healthy: bool, **change: object) -> float:
            time.sleep(chance.random())  # any phase of the poll
            offer = HEALTHY if healthy else UNHEALTHY
            return time_until(partial(rig.driver.set, physical_id, **change), lambda: rig.offer(physical_id) == offer)

        def time_relisting() -> float:
            rig.kubelet.stop()
            time.sleep(3 * chance.random())
            time_until(rig.kubelet.start, lambda: rig.kubelet.devices)
            return rig.kubelet.listed_at - rig.kubelet.started_at

        faults: list[dict[str, int]] = [{"health": 2}, {"health": 0xFFFFFFFF}, {"fail_health": -8010}]
        show("chip fault to unhealthy", [time_chip(n, False, **faults[n % 3]) for n in range(8)], 2)
        show("recovery to offered", [time_chip(n, True, health=0, fail_health=0) for n in range(8)], 6)
        show("new kubelet socket to device list", [time_relisting() for _ in range(10)], 0.3)
        show("hung call to unhealthy", [time_chip(n, False, hang="all") for n in range(2)], 10)
        show("chip fault to unhealthy, beside hung calls", [time_chip(n, False, health=2) for n in range(2, 5)], 2)
        rig.api.stop()
        rig.driver.set(5, health=2)
        time.sleep(20)
        show("API server back to report", [time_until(rig.api.start, lambda: rig.offer(5)[2] == 0)], 10)
        lock = partial(rig.annotate_node, {LOCK: format_lock("gone")})  # the worst time: just after a report
        time.sleep(0.5)
        show("stale lock to released", [time_until(lock, lambda: not rig.lock())], 45)
        show("Allocate under a hung API server, until the kubelet is free", [time_hung_allocate(rig)], 30)
        rig.driver.set(6, hang="all")
        time.sleep(1.5)
        show("SIGTERM to exit, during a hung call", [time_until(plugin.stop, lambda: plugin.wait() == 0)], 3)


def main() -> None:
    with ThreadPoolExecutor() as pool:
        late_chip = pool.submit(time_late_chip)  # over two minutes of waiting, on a node of its own
        time_faults()
        show("kernel gets a chip until it is offered", [late_chip.result()], 90)


if __name__ == "__main__":
    main()
