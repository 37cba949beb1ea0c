"""`make soak`: many allocations on the simulated node, with every kind of fault mixed in.

With --guess there are no faults. Instead, the daemon chooses the pod at random.
"""

from __future__ import annotations

import argparse
import random
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from testbed.standins.apiserver import Fault
from testbed.standins.checkpoint import Entry
from testbed.standins.kubelet import SANDBOX_SECONDS, AdmissionError, StartError, list_lasting_containers
from testbed.standins.process import until
from testbed.standins.rig import Rig
from testbed.standins.scheduler import Ask, Json

KUBELET_VERSION = "1.29.4"  # it still lists finished and rejected pods, which makes it the harder case
GROWTH_ALLOWED = {"rss_mib": 4, "threads": 8, "descriptors": 4}
FAILING_CHIPS = (6, 7)  # only two, so that the kubelet always has enough healthy devices
HEALTHY: dict[str, object] = {"health": 0, "fail_health": 0, "hang": ""}
PROGRESS_SECONDS = 60
TEMPLATES = ("vir05_1c_16g", "vir10_3c_32g")
GUESSING_PLUGIN = (sys.executable, "-m", "testbed.standins.guessing_plugin")
WAITING_PODS = 3  # with --guess, beside the pod that the kubelet admits
LINGERING_PODS = 2  # with --guess: a blocked container is tried again after this many further admissions


@dataclass(frozen=True)
class SoakPod:
    manifest: Json
    asks: Sequence[Ask]
    assigned: bool

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.manifest["metadata"]["uid"])


def is_clash(env: dict[str, str], entry: Entry) -> bool:
    """Whether the two replies name one chip, and either has it whole."""
    envs = [env, dict(entry.decode_reply().envs)]
    ours, theirs = (set(each.get("ASCEND_VISIBLE_DEVICES", "").split(",")) for each in envs)
    return bool(ours & theirs) and not all("ASCEND_VNPU_SPECS" in each for each in envs)


class Soak:
    """Owns the seeded choices and the tally. Each story leaves the node without pods."""

    def __init__(self, rig: Rig, seed: int) -> None:
        self.rig = rig
        self.chance = random.Random(seed)
        self.tally = Counter[str]()
        self.physical_ids = {rig.driver.uuid(n): n for n in rig.driver.chips}
        self.started_at = time.monotonic()
        self.running: dict[str, set[str]] = {}  # for each admitted pod's UID, its app containers that have started
        self.misdirected: list[tuple[SoakPod, str]] = []  # the blocked containers of the pods that the kubelet knows
        self.stories: dict[Callable[[], None], float] = {
            self.run_pods: 880,
            self.disturb_api: 100,
            self.disturb_chip: 10,
            self.disturb_kubelet: 5,
            self.restart_api: 2,
            self.show_deleted_namesake: 2,
            self.reject_pod: 2,
            self.replace_pod: 0.25,
            self.delay_list: 0.25,
        }

    # --- Pods ---

    def choose_ask(self, init: bool) -> Ask:
        template = self.chance.choice(["", *TEMPLATES])
        chips = range(8) if self.chance.random() < 0.1 else range(6)
        return self.rig.ask(*self.chance.sample(chips, 1 if template else 2), template=template, init=init)

    def choose_asks(self) -> list[Ask]:
        return [self.choose_ask(init) for init in self.chance.choice([[False], [False, False], [True, False]])]

    def choose_name(self) -> str:
        """Half of the pods take the name of an earlier one, as a StatefulSet's do."""
        if self.chance.random() < 0.5:
            return f"job-{self.tally['pods']}"
        return self.chance.choice([f"set-{n}" for n in range(5) if not self.rig.pod(f"set-{n}")])

    def create(self, name: str, asks: Sequence[Ask], *, lock: bool = False, assigned: bool = True) -> SoakPod:
        self.tally["pods"] += 1
        return SoakPod(self.rig.assign(name, *asks, lock=lock, assigned=assigned), asks, assigned)

    def create_rival(self, name: str, pod: SoakPod) -> SoakPod:
        """A pod that asks the kubelet for just what `pod` does, but is assigned other chips."""
        asks = []
        for ask in pod.asks:
            chips = [(self.physical_ids[uuid] + 1) % 6 for uuid in ask.uuids[:1]]
            chips += [(chips[0] + 1) % 6 for _ in ask.uuids[1:]]
            asks.append(self.rig.ask(*chips, template=ask.template, init=ask.init))
        return self.create(name, asks)

    def admit(self, pod: SoakPod, *, misleading: bool = False) -> None:
        """Only a story that misleads the daemon on purpose may make it guess wrong."""
        try:
            replies = self.rig.kubelet.admit(pod.manifest)
        except AdmissionError as error:
            self.rig.set_status(pod.manifest, phase="Failed", reason="UnexpectedAdmissionError", message=str(error))
            self.count(self.judge_refusal(pod, str(error), misleading), pod, error)
        else:
            self.tally["allocations"] += len(replies)
            self.start_containers(pod, replies, misleading)

    def start_containers(self, pod: SoakPod, replies: dict[str, Any], misleading: bool) -> None:
        """Each container is tried, also after a blocked one. Its env alone says whether it has the right slice."""
        self.running[pod.uid] = set()
        outcomes = set()
        for (name, reply), ask in zip(replies.items(), pod.asks):
            env = dict(reply.envs)
            if pod.assigned and env == self.expect_env(ask):
                outcome = self.start_sound_container(pod, name, env)
            elif self.try_start(pod, name, 0):
                outcome = "wrong slices"
            else:
                outcome = "bad guesses blocked" if misleading else "wrong guesses"
                self.misdirected.append((pod, name))
            self.count(outcome, pod, env)
            outcomes.add(outcome)
        if outcomes == {"started"}:
            running = [{"name": each["name"], "state": {"running": {}}} for each in pod.manifest["spec"]["containers"]]
            self.rig.set_status(pod.manifest, phase="Running", containerStatuses=running)

    def start_sound_container(self, pod: SoakPod, name: str, env: dict[str, str]) -> str:
        """The stories choose chips blindly, so some pods must wait for one. No other may be held back even once."""
        others = self.running.keys() - {pod.uid}
        clashes = [e for e in self.rig.kubelet.checkpoint.entries if e.pod_uid in others and is_clash(env, e)]
        if not self.try_start(pod, name, 0.02 if clashes else SANDBOX_SECONDS):
            if clashes:
                return "waited for a chip"
            return "held up by SIGKILL" if self.is_killing() else "wrong holds of sound containers"
        if any(entry.container in self.running[entry.pod_uid] for entry in clashes):
            return "wrong starts on another pod's chip"
        if name in list_lasting_containers(pod.manifest):
            self.running[pod.uid].add(name)
        return "started"

    def try_start(self, pod: SoakPod, name: str, seconds: float) -> bool:
        try:
            self.rig.kubelet.start_container(pod.manifest, name, seconds)
        except StartError:
            return False
        return True

    def retry_misdirected(self) -> None:
        """A first try can come before the daemon has judged the reply. The kubelet tries while it knows the pod."""
        self.misdirected = [(pod, name) for pod, name in self.misdirected if name in self.list_served(pod)]
        for pod, name in self.misdirected:
            if self.try_start(pod, name, 0):
                self.count("wrong slices", pod, f"a late start of {name}")

    def list_served(self, pod: SoakPod) -> list[str]:
        return list(self.rig.kubelet.device_ids(pod.manifest)) if pod.uid in self.rig.kubelet.pods else []

    def is_killing(self) -> bool:
        return any(fault.after for fault in self.rig.api.faults)  # only kill_plugin's has that

    def expect_env(self, ask: Ask) -> dict[str, str]:
        env = {"ASCEND_VISIBLE_DEVICES": ",".join(str(self.physical_ids[uuid]) for uuid in ask.uuids)}
        if ask.template:
            env["ASCEND_VNPU_SPECS"] = ask.template
        return env

    def judge_refusal(self, pod: SoakPod, message: str, misleading: bool) -> str:
        chips = {self.physical_ids[uuid] for ask in pod.asks for uuid in ask.uuids}
        if self.is_killing():
            return "failed by SIGKILL"
        if not pod.assigned:
            return "unassigned pods refused"
        if "unhealthy" in message and (misleading or chips.intersection(FAILING_CHIPS)):
            return "refused on an unhealthy chip"
        if misleading and "refused before" in message and self.has_wrong_reply(pod):
            return "refused after a bad guess"  # the daemon failed the pod between two of its containers
        return "wrong refusals"

    def has_wrong_reply(self, pod: SoakPod) -> bool:
        entries = [entry for entry in self.rig.kubelet.checkpoint.entries if entry.pod_uid == pod.uid]
        return any(dict(entry.decode_reply().envs) != self.expect_env(ask) for entry, ask in zip(entries, pod.asks))

    def count(self, outcome: str, pod: SoakPod, detail: object) -> None:
        self.tally[outcome] += 1
        if outcome.startswith("wrong"):
            print(f"{outcome}: pod {pod.name} asked for {pod.asks} and got {detail}", flush=True)

    def delete(self, *pods: SoakPod) -> None:
        until(lambda: not self.rig.lock(), 45, every=0.002)
        self.retry_misdirected()
        for pod in pods:
            self.rig.delete_pod(pod.name)
            self.running.pop(pod.uid, None)

    # --- Stories ---

    def run_pods(self) -> None:
        """One pod under the lock, or a few at once without it, among them some that skipped the scheduler."""
        if self.chance.random() < 0.75:
            pods = [self.create(self.choose_name(), self.choose_asks(), lock=True)]
        else:
            assigned = [self.chance.random() < 0.8 for _ in range(3)]
            pods = [self.create(self.choose_name(), self.choose_asks(), assigned=each) for each in assigned]
        self.chance.shuffle(pods)
        for pod in pods:
            self.admit(pod)
        self.delete(*pods)

    def kill_plugin(self) -> None:
        request = self.chance.choice(["GET .*/pods", "PATCH .*/pods/"])
        self.rig.api.faults = [Fault(request, after=lambda: self.rig.plugin.stop(signal.SIGKILL))]
        pod = self.create(self.choose_name(), [self.rig.ask(0), self.rig.ask(1)], lock=True)
        self.admit(pod)
        self.rig.plugin.wait()
        self.rig.api.faults = []
        self.rig.start_with_metrics()
        for name in self.list_served(pod):
            if not self.try_start(pod, name, SANDBOX_SECONDS):
                self.count("wrong holds after a restart", pod, f"a shut gate for {name}")
        self.delete(pod)

    def disturb_api(self) -> None:
        request = self.chance.choice(["GET .*/pods", "PATCH .*/pods/", "GET .*/nodes/", "PATCH .*/nodes/"])
        faults = [Fault(request, 2, status) for status in (401, 429, 500, 503)]
        faults += [Fault("PATCH .*/pods/", status=409), Fault(request, lose_reply=True), Fault(request, delay=0.05)]
        self.rig.api.faults = [self.chance.choice(faults)]
        self.rig.api.stale_cache = None
        if self.chance.random() < 0.2:
            self.rig.api.freeze_cache()
        self.run_pods()

    def restart_api(self) -> None:
        self.rig.api.stop()
        restart = threading.Timer(0.1, self.rig.api.start)
        restart.start()
        self.run_pods()
        restart.join()

    def disturb_kubelet(self) -> None:
        registrations = len(self.rig.kubelet.registrations)
        self.chance.choice(self.rig.list_kubelet_mishaps())()
        self.rig.wait_for_registration(registrations + 1)
        self.rig.scrape("ascend_device_plugin_build_info")

    def disturb_chip(self) -> None:
        faults: list[dict[str, object]] = [{"health": 2}, {"health": 0xFFFFFFFF}, {"fail_health": -8010}]
        faults += [{"hang": "all"}, {}, {}, {}]
        self.rig.driver.set(self.chance.choice(FAILING_CHIPS), **{**HEALTHY, **self.chance.choice(faults)})

    def reject_pod(self) -> None:
        """The kubelet rejects an assigned pod, and admits its like before the API server hears of that."""
        rejected = self.create(self.choose_name(), self.choose_asks())
        sound = self.create_rival(self.choose_name(), rejected)
        self.rig.kubelet.end_pod(rejected.manifest)
        status = {"phase": self.chance.choice(["Failed", "Pending"])}
        report = threading.Timer(0.1, self.rig.set_status, [rejected.manifest], status)
        report.start()
        self.admit(sound, misleading=True)
        report.join()
        self.delete(rejected, sound)

    def replace_pod(self) -> None:
        """A finished pod is replaced under its name while the kubelet, which still lists it, admits another."""
        finished = self.create(self.choose_name(), [self.rig.ask(0)])
        self.admit(finished)
        self.rig.finish_pod(finished.name)
        self.running.pop(finished.uid, None)
        other = self.create(self.choose_name(), self.choose_asks())
        self.rig.api.delete_pod(finished.name)
        namesake = self.create_rival(finished.name, other)
        self.admit(other, misleading=True)
        self.rig.kubelet.remove_pod(finished.manifest)
        self.admit(namesake, misleading=True)
        self.delete(other, namesake)

    def show_deleted_namesake(self) -> None:
        """The API server's cache still shows a deleted pod, whose name a new pod has taken."""
        deleted = self.create(self.choose_name(), self.choose_asks())
        self.rig.api.freeze_cache()
        self.delete(deleted)
        namesake = self.create_rival(deleted.name, deleted)
        self.admit(namesake, misleading=True)
        self.rig.api.stale_cache = None
        self.delete(namesake)

    def delay_list(self) -> None:
        first = self.create(self.choose_name(), [self.choose_ask(init=False)])
        second = self.create_rival(self.choose_name(), first)
        self.rig.kubelet.list_delay_seconds = 1.5
        self.admit(second)
        self.rig.kubelet.list_delay_seconds = 0
        self.admit(first)
        self.delete(first, second)

    # --- The run ---

    def tell(self, story: Callable[[], None]) -> None:
        self.tally[story.__name__] += 1
        story()
        self.rig.api.expire_events()
        self.rig.api.requests.clear()
        self.rig.api.pod_patches.clear()

    def run_until(self, allocations: float) -> None:
        printed_at = time.monotonic()
        while self.tally["allocations"] < allocations:
            self.tell(self.chance.choices(list(self.stories), list(self.stories.values()))[0])
            if time.monotonic() - printed_at > PROGRESS_SECONDS:
                printed_at = time.monotonic()
                self.print_progress()

    def count_stale_gates(self) -> int:
        """Those that outlive their replies. A shut gate goes only once the kubelet has recorded a later one."""

        def count() -> int:
            recorded = {entry.find_gate() for entry in self.rig.kubelet.checkpoint.entries}
            return len(self.rig.kubelet.list_gates() - recorded)

        last = self.create("last", [self.rig.ask(0)])
        self.rig.kubelet.admit(last.manifest)
        with suppress(TimeoutError):
            until(lambda: not count())
        return count()

    def print_progress(self) -> None:
        minutes = (time.monotonic() - self.started_at) / 60
        footprint = ", ".join(f"{name} {self.rig.plugin.footprint()[name]:.0f}" for name in GROWTH_ALLOWED)
        print(f"{minutes:.1f} min: {self.tally['allocations']} allocations; {footprint}", flush=True)


class GuessingSoak(Soak):
    """Owns a queue of waiting pods, in which no two containers have the same slice."""

    def __init__(self, rig: Rig, seed: int) -> None:
        super().__init__(rig, seed)
        self.stories = {self.admit_oldest: 1}
        self.waiting = deque[SoakPod]()
        self.lingering = deque[SoakPod]()  # deleted, but the kubelet has not handled that yet

    def choose_asks(self) -> list[Ask]:
        taken = [self.expect_env(ask) for pod in self.waiting for ask in pod.asks]
        asks: list[Ask] = []
        for init in self.chance.choice([[False], [False, False], [True, False], [False, False, False]]):
            ask = self.choose_ask(init)
            while self.expect_env(ask) in taken:
                ask = self.choose_ask(init)
            taken.append(self.expect_env(ask))
            asks.append(ask)
        return asks

    def admit_oldest(self) -> None:
        while len(self.waiting) <= WAITING_PODS:
            self.waiting.append(self.create(self.choose_name(), self.choose_asks()))
        pod = self.waiting.popleft()
        self.admit(pod, misleading=True)
        self.retry_misdirected()
        self.rig.api.delete_pod(pod.name)
        self.running.pop(pod.uid, None)
        self.lingering.append(pod)
        if len(self.lingering) > LINGERING_PODS:
            self.rig.kubelet.remove_pod(self.lingering.popleft().manifest)


def soak(rig: Rig, allocations: int, seed: int, kills: int) -> list[str]:
    """Returns what went wrong. The kills come first, so that one process lives through most of the run."""
    run = Soak(rig, seed)
    rig.set_constants(GATE_PATIENCE_SECONDS=1)
    rig.start_with_metrics()
    for _ in range(kills):
        run.tell(run.kill_plugin)
    for story in run.stories:  # so that a short run has the rare ones too
        run.tell(story)
    return finish(run, allocations)


def soak_with_guesses(rig: Rig, allocations: int, seed: int) -> list[str]:
    """Returns what went wrong. A run proves nothing unless most guesses were bad, and the good ones started."""
    run = GuessingSoak(rig, seed)
    rig.command = GUESSING_PLUGIN
    rig.start_with_metrics()
    rig.kubelet.options.get_preferred_allocation_available = False  # for speed: it has no bearing on the verdict
    problems = finish(run, allocations)
    if run.tally["bad guesses blocked"] < allocations / 2:
        problems.append("too few bad guesses were blocked")
    if run.tally["started"] < allocations / 50:
        problems.append("too few containers started")
    return problems


def finish(run: Soak, allocations: int) -> list[str]:
    rig = run.rig
    run.run_until(allocations / 4)
    early = rig.plugin.footprint()
    run.run_until(allocations)
    late = rig.plugin.footprint()
    run.print_progress()
    print(dict(run.tally))

    problems = [f"{count} {what}" for what, count in run.tally.items() if what.startswith("wrong")]
    for name, allowed in GROWTH_ALLOWED.items():
        print(f"{name}: {early[name]:.0f} -> {late[name]:.0f}")
        if late[name] > early[name] + allowed:
            problems.append(f"{name} grew")
    stale_gates = run.count_stale_gates()
    if stale_gates:
        problems.append(f"{stale_gates} gates piled up")
    if rig.plugin.stop() != 0:
        problems.append("the daemon did not exit 0")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocations", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--kubelet_version", default=KUBELET_VERSION)
    parser.add_argument("--guess", action="store_true", help="let the daemon choose the pod at random")
    options = parser.parse_args()
    with Rig(kubelet_version=options.kubelet_version, pod_resources=not options.guess) as rig:
        problems = ["the run did not finish"]
        try:
            if options.guess:
                problems = soak_with_guesses(rig, options.allocations, options.seed)
            else:
                problems = soak(rig, options.allocations, options.seed, options.kills)
        finally:
            if problems:
                print(rig.plugin.log()[-4000:])
    if problems:
        raise SystemExit("\n".join(problems))
    print("no container started with a wrong slice, no sound one was held back, and no lock or gate was left behind")


if __name__ == "__main__":
    main()
