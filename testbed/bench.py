"""`make bench`: speed and footprint against the real API server, each figure beside its floor."""

from __future__ import annotations

import json
import os
import ssl
import sys
import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import partial
from statistics import median, quantiles

from testbed.cluster import PODS_PATH, Client, Cluster
from testbed.driver import PRESETS, PROJECT, make_chip
from testbed.kubelet import Kubelet
from testbed.process import MODULE, SCRIPT, Process, run, until
from testbed.rig import NODE, fetch
from testbed.scheduler import LOCK, Json, format_lock

PENDING = f"/api/v1/pods?fieldSelector=spec.nodeName%3D{NODE}%2Cstatus.phase%3DPending&resourceVersion=0"
IMPORTS = "import os, time, grpc, yaml, google.protobuf.descriptor_pool, google.protobuf.internal.builder"
IDLE_SERVER = f"{IMPORTS}, concurrent.futures as f; s = grpc.server(f.ThreadPoolExecutor()); s.start(); time.sleep(1e6)"


def time_ms(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - started)


def show(figure: str, ours: list[float], floor: list[float]) -> None:
    spread = f"p90 {quantiles(ours, n=10)[-1]:.1f}"
    ratio = median(ours) / median(floor)
    print(f"{figure}: {median(ours):.1f} ms ({spread}), floor {median(floor):.1f} ms, ratio {ratio:.2f}")


def time_burst(cluster: Cluster) -> None:
    """32 pods under the real kubelet, each bound as soon as the lock is free."""
    plugin = cluster.launch_plugin()
    until(lambda: cluster.allocatable("Ascend910B3") == 32)
    earlier = len(cluster.list_plugin_requests())

    def burst() -> None:
        for number in range(32):
            cluster.assign(f"burst-{number}", cluster.driver.ask(number // 4, template="vir05_1c_16g"))
        until(lambda: LOCK not in cluster.node_annotations(), every=0.005)

    def is_admitted(name: str) -> bool:
        return name in cluster.list_device_ids()

    def plain_burst() -> None:
        for name in (f"plain-{number}" for number in range(32)):
            cluster.assign(name, cluster.driver.ask())
            until(partial(is_admitted, name), every=0.015)
            cluster.annotate_node({LOCK: None})

    ours = time_ms(burst) / 1000
    phases = Counter(cluster.wait_for_pod(f"burst-{number}")["phase"] for number in range(32))
    requests = len(cluster.list_plugin_requests()) - earlier
    cluster.delete_pods()
    print(f"burst of 32 pods, first lock to last release: {ours:.1f} s, floor {time_ms(plain_burst) / 1000:.1f} s")
    print(f"  pods: {dict(phases)}; API requests a pod: {requests / 32:.2f}; warnings: {plugin.log().count('WARNING')}")
    cluster.reset()


class Bench:
    """The daemon between the real API server and the stand-in kubelet, which makes calls that can be timed alone."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.kubelet = cluster, Kubelet(cluster.folder / "stand-in")
        self.bare = Client(ssl.create_default_context(cafile=cluster.folder / "ca.pem"), cluster.create_plugin_token())
        self.kubelet.start()
        self.idler = Process([sys.executable, "-c", IDLE_SERVER], cluster.folder / "idler")

    def launch_plugin(self, command: tuple[str, ...] = MODULE) -> tuple[Process, float]:
        """The daemon, and the milliseconds until the kubelet had its devices."""
        self.kubelet.hang_up()
        environment = {**self.cluster.driver.environment, "PYTHONPATH": str(PROJECT)}
        plugin = self.cluster.launch_plugin(
            f"--kubelet_root={self.kubelet.folder.parent}", command=command, **environment
        )
        until(lambda: self.kubelet.devices)
        return plugin, 1000 * (self.kubelet.listed_at - plugin.started_at)

    def time_start(self, command: tuple[str, ...], name: str) -> None:
        ours, floor = [], []
        for _ in range(21):
            floor.append(time_ms(lambda: run(sys.executable, "-c", f"{IMPORTS}; os._exit(0)")))
            plugin, milliseconds = self.launch_plugin(command)
            ours.append(milliseconds)
            plugin.stop()
        show(f"start to first device list, {name}", ours, floor)

    def assign(self, name: str) -> Json:
        self.cluster.annotate_node({LOCK: format_lock(name)})
        pod = self.cluster.api("POST", PODS_PATH, self.cluster.make_pod(name, self.cluster.driver.ask(1)))
        until(lambda: self.cluster.api("GET", PENDING)["items"], every=0.002)  # a kubelet learns of it from that cache
        return pod

    def list_and_patch(self) -> None:
        metadata = self.bare("GET", PENDING)["items"][0]["metadata"]
        changes = {"hami.io/bind-phase": "success", "hami.io/Ascend910B3-devices-to-allocate": ";", "served": "1"}
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"], "annotations": changes}}
        self.bare("PATCH", f"{PODS_PATH}/{metadata['name']}", patch)

    def time_allocate(self, rounds: int) -> None:
        ours, both, floor, released = [], [], [], []
        for number in range(2 * rounds):
            pod = self.assign(f"timed-{number}")
            if number % 2:
                floor.append(time_ms(self.list_and_patch))
            else:
                self.kubelet.admit(pod)
                ours.append(1000 * self.kubelet.allocate_seconds)
                both.append(ours[-1] + 1000 * self.kubelet.prefer_seconds)
                released.append(
                    time_ms(lambda: until(lambda: LOCK not in self.cluster.node_annotations(), every=0.002))
                )
                del self.kubelet.held["default", f"timed-{number}"]
            self.cluster.api("DELETE", f"{PODS_PATH}/timed-{number}?gracePeriodSeconds=0")
            until(lambda: not self.cluster.api("GET", PENDING)["items"], every=0.002)
        self.cluster.annotate_node({LOCK: None})
        show("Allocate", ours, floor)
        show("GetPreferredAllocation and Allocate together", both, floor)
        print(f"reply to lock seen gone: {median(released):.1f} ms")

    def watch_idle(self, plugin: Process, seconds: int, scrape: bool) -> None:
        before = [process.footprint() for process in (plugin, self.idler)]
        earlier, scrapes = len(self.cluster.list_plugin_requests()), []
        for _ in range(seconds // 15):
            time.sleep(15)
            if scrape:
                scrapes.append(time_ms(lambda: fetch("http://127.0.0.1:9395/metrics")))
        print(f"idle for {seconds} s,", f"scraped every 15 s in {median(scrapes):.0f} ms" if scrape else "not scraped")
        for name, start, end in zip(("plugin", "floor"), before, (plugin.footprint(), self.idler.footprint())):
            cpu = 100 * (end["cpu_seconds"] - start["cpu_seconds"]) / seconds
            print(f"  {name}: {end['rss_mib']:.1f} MiB, {cpu:.2f}% of a core")
        requests = self.cluster.list_plugin_requests()[earlier:]
        kinds = Counter(r["verb"] + " from cache" * ("resourceVersion=0" in r["requestURI"]) for r in requests)
        stamps = [r["stageTimestamp"] for r in requests if r["verb"] == "patch"]
        times = [datetime.strptime(stamp, "%Y-%m-%dT%H:%M:%S.%f%z").timestamp() for stamp in stamps]
        gaps = [round(later - earlier, 1) for earlier, later in zip(times, times[1:])]
        print(f"  API requests: {dict(kinds)}; seconds between patches: {gaps}")

    def fill_node(self, pods: int) -> None:
        """Running pods, of which as many hold a slice as the chips have room for beside the timed one."""
        for number in range(len(self.kubelet.held), pods):
            chip = number % len(self.cluster.driver.chips)
            sliced = number % 100 < 48
            ask = self.cluster.driver.ask(*[chip] * sliced, template="vir05_1c_16g")
            self.cluster.api("POST", PODS_PATH, self.cluster.make_pod(f"filler-{number}", ask))
            self.cluster.api("PATCH", f"{PODS_PATH}/filler-{number}/status", {"status": {"phase": "Running"}})
            self.kubelet.held["default", f"filler-{number}"] = {"c0": [f"held-{number}"] * sliced}


def main() -> None:
    cluster = Cluster()
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores, {os.uname().machine}; the NPUs are simulated")
    cluster.kubectl("apply", "-f", PROJECT / "daemonset.yaml")
    cluster.driver.plug_in(PRESETS["910B"])
    time_burst(cluster)
    cluster.stop("kubelet", "containerd", "kube-controller-manager", "kube-scheduler")
    bench = Bench(cluster)

    print("\n8 chips")
    bench.time_start(MODULE, "from bytecode")
    bench.time_start(SCRIPT, "as a script")
    plugin, _ = bench.launch_plugin()
    bench.time_allocate(200)
    print(f"the node object has {len(json.dumps(cluster.node(), separators=(',', ':')))} bytes")
    for scrape in (False, True):
        bench.watch_idle(plugin, 90, scrape)

    for chips, pods in ((16, 100), (160, 1000)):
        plugin.stop()
        cluster.driver.plug_in(make_chip("910B3", n, n // 4, n % 4) for n in range(chips))
        print(f"\n{chips} chips, {pods} pods")
        bench.time_start(MODULE, "from bytecode")
        plugin, _ = bench.launch_plugin()
        bench.fill_node(pods)
        bench.time_allocate(50)
        bench.watch_idle(plugin, 45, scrape=True)


if __name__ == "__main__":
    main()
