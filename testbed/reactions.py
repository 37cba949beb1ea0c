"""The second half of `make bench`: how soon the daemon reacts to each fault, on the simulated node."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from testbed.apiserver import Fault
from testbed.kubelet import AdmissionError
from testbed.process import until
from testbed.rig import Rig
from testbed.scheduler import LOCK, format_lock


def time_until(cause: Callable[[], object], effect: Callable[[], object]) -> float:
    started = time.monotonic()
    cause()
    until(effect, 90, every=0.005)
    return time.monotonic() - started


def show(figure: str, seconds: list[float], limit: float) -> None:
    print(f"{figure}: worst of {len(seconds)} is {max(seconds):.2f} s (limit {limit:g} s)")


def time_hung_allocate(rig: Rig) -> float:
    pod, started = rig.assign("job", rig.ask(7)), time.monotonic()
    rig.api.faults.append(Fault(times=float("inf"), delay=60))
    with suppress(AdmissionError):
        rig.admit(pod)
    rig.api.faults.clear()
    return time.monotonic() - started


def main() -> None:
    chance = random.Random(1)
    with Rig() as rig:
        daemon = rig.start_with_metrics()

        def time_chip(physical_id: int, healthy: bool, **change: object) -> float:
            time.sleep(chance.random())  # any phase of the poll
            offer = ({"Healthy"}, True, 4) if healthy else ({"Unhealthy"}, False, 0)
            return time_until(partial(rig.driver.set, physical_id, **change), lambda: rig.offer(physical_id) == offer)

        def time_relisting() -> float:
            rig.kubelet.stop()
            time.sleep(3 * chance.random())
            time_until(rig.kubelet.start, lambda: rig.kubelet.devices)
            return rig.kubelet.listed_at - rig.kubelet.started_at

        faults: list[dict[str, int]] = [{"health": 2}, {"health": 0xFFFFFFFF}, {"fail_health": -8010}]
        show("chip fault to fenced", [time_chip(n, False, **faults[n % 3]) for n in range(8)], 2)
        show("recovery to offered", [time_chip(n, True, health=0, fail_health=0) for n in range(8)], 6)
        show("new kubelet socket to device list", [time_relisting() for _ in range(10)], 0.3)
        show("hung call to fenced", [time_chip(n, False, hang="all") for n in range(2)], 10)
        show("chip fault to fenced, beside hung calls", [time_chip(n, False, health=2) for n in range(2, 5)], 2)
        rig.api.stop()
        rig.driver.set(5, health=2)
        time.sleep(20)
        show("API server back to report", [time_until(rig.api.start, lambda: rig.offer(5)[2] == 0)], 10)
        lock = partial(rig.api.annotate_node, {LOCK: format_lock("gone")})  # the worst time: just after a report
        time.sleep(0.5)
        show("dead lock to released", [time_until(lock, lambda: not rig.lock())], 45)
        show("Allocate under a hung API server, until the kubelet is free", [time_hung_allocate(rig)], 30)
        rig.driver.set(6, hang="all")
        time.sleep(1.5)
        show("SIGTERM to exit, during a hung call", [time_until(daemon.stop, lambda: daemon.wait() == 0)], 3)


if __name__ == "__main__":
    main()
