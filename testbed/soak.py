"""`make soak`: many allocations on the simulated node, with every kind of fault mixed in."""

from __future__ import annotations

import argparse
import random
import signal
import threading
from collections import Counter

from testbed.apiserver import Fault
from testbed.kubelet import AdmissionError
from testbed.process import until
from testbed.rig import Rig
from testbed.scheduler import Ask

GROWTH_ALLOWED = {"rss_mib": 4, "threads": 8, "descriptors": 4}


class Soak:
    """Owns the seeded choices and the tally."""

    def __init__(self, rig: Rig, seed: int) -> None:
        self.rig, self.chance, self.tally = rig, random.Random(seed), Counter[str]()
        self.physical_ids = {rig.driver.uuid(n): str(n) for n in rig.driver.chips}

    def kill(self) -> None:
        self.rig.plugin.stop(signal.SIGKILL)

    def was_killed(self) -> bool:
        return any(fault.after and fault.times < 1 for fault in self.rig.api.faults)

    def disturb_api(self) -> None:
        match = self.chance.choice(["GET .*/pods", "PATCH .*/pods/", "GET .*/nodes/", "PATCH .*/nodes/"])
        faults = [Fault(match, 2, status) for status in (401, 429, 500, 503)]
        faults += [Fault("PATCH .*/pods/", status=409), Fault(match, lose_reply=True), Fault(match, delay=0.05)]
        self.rig.api.faults = [self.chance.choice(faults)]
        self.rig.api.stale_cache = dict(self.rig.api.objects) if self.chance.random() < 0.2 else None

    def restart_api(self) -> None:
        self.rig.api.stop()
        restart = threading.Timer(0.1, self.rig.api.start)
        restart.start()
        self.run_pods()
        restart.join()

    def disturb_kubelet(self) -> None:
        kubelet, registrations = self.rig.kubelet, len(self.rig.kubelet.registrations)
        self.chance.choice(self.rig.list_kubelet_mishaps())()
        until(lambda: len(kubelet.registrations) > registrations and kubelet.devices)

    def disturb_chip(self) -> None:
        """Only chips 6 and 7, so that the kubelet always has enough healthy devices."""
        well = {"health": 0, "fail_health": 0, "hang": ""}
        faults = [("health", 2), ("health", 0xFFFFFFFF), ("fail_health", -8010), ("hang", "all"), *well.items()]
        self.rig.driver.set(self.chance.choice([6, 7]), **well | dict([self.chance.choice(faults)]))

    def choose_ask(self, init: bool) -> Ask:
        template = self.chance.choice(["", "vir05_1c_16g", "vir10_3c_32g"])
        return self.rig.ask(*self.chance.sample(range(8), 1 if template else 2), template=template, init=init)

    def run_pods(self) -> None:
        """One pod under the lock, or a few at once without it, among them some that skipped the scheduler."""
        rig, pods, count = self.rig, [], self.chance.choice([1, 1, 1, 3])
        for _ in range(count):
            self.tally["pods"] += 1
            asks = [self.choose_ask(init) for init in self.chance.choice([[False], [False, False], [True, False]])]
            assigned = count == 1 or self.chance.random() < 0.8
            pods.append(
                (rig.assign(f"p{self.tally['pods']}", *asks, lock=count == 1, assigned=assigned), asks, assigned)
            )
        self.chance.shuffle(pods)
        for pod, asks, assigned in pods:
            try:
                replies = rig.admit(pod)
            except AdmissionError:
                killed = self.was_killed()
                self.tally["failed by SIGKILL" if killed else "wrong refusals" if assigned else "strays refused"] += 1
                replies = {}
            for ask, reply in zip(asks, replies.values()):
                env = {"ASCEND_VISIBLE_DEVICES": ",".join(self.physical_ids[uuid] for uuid in ask.uuids)}
                env |= {"ASCEND_VNPU_SPECS": ask.template} if ask.template else {}
                self.tally["allocations" if assigned and dict(reply.envs) == env else "wrong grants"] += 1
            if self.was_killed():
                rig.api.faults = []
                rig.start_with_metrics()
        until(lambda: not rig.lock(), 45, every=0.002)
        for pod, _, _ in pods:
            rig.delete_pod(pod["metadata"]["name"])

    def run_until(self, allocations: float) -> None:
        disturbances = [self.disturb_api, self.disturb_chip, self.disturb_kubelet, self.restart_api, None]
        while self.tally["allocations"] < allocations:
            if disturb := self.chance.choices(disturbances, [10, 2, 1, 1, 86])[0]:
                self.tally["faults"] += 1
                disturb()
                self.rig.scrape("ascend_device_plugin_build_info")
            self.run_pods()


def soak(rig: Rig, allocations: int, seed: int, kills: int) -> list[str]:
    """Returns what went wrong. The kills come first, so that one process lives through most of the run."""
    run = Soak(rig, seed)
    rig.start_with_metrics()
    for _ in range(kills):
        rig.api.faults = [Fault(run.chance.choice(["GET .*/pods", "PATCH .*/pods/"]), after=run.kill)]
        run.run_pods()
    run.run_until(allocations / 4)
    early = rig.plugin.footprint()
    run.run_until(allocations)
    late = rig.plugin.footprint()
    print(dict(run.tally), *(f"{name}: {early[name]:.0f} -> {late[name]:.0f}" for name in GROWTH_ALLOWED), sep="\n")
    problems = [f"{count} {what}" for what, count in run.tally.items() if what.startswith("wrong")]
    problems += [f"{name} grew" for name, allowed in GROWTH_ALLOWED.items() if late[name] > early[name] + allowed]
    return problems + ["the daemon did not exit 0"] * (rig.plugin.stop() != 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocations", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=5)
    with Rig() as rig:
        problems = soak(rig, **vars(parser.parse_args()))
        if problems:
            raise SystemExit("\n".join([rig.plugin.log()[-4000:], *problems]))
    print("no wrong grant, and no lock left behind")


if __name__ == "__main__":
    main()
