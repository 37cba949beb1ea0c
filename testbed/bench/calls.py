"""The parts of `make bench` that put each program between the real API server and a stand-in kubelet.

Unlike a real kubelet, the stand-in can time each of its calls alone. The programs serve the same node side by side.
"""

from __future__ import annotations

import ssl
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import deviceplugin_pb2 as pb
from testbed.bench.idle import SCRAPE_SECONDS, measure_cpu_percent
from testbed.bench.node import TEMPLATE
from testbed.bench.table import FLOOR, Program, Table, take_turns, time_ms
from testbed.cluster.cluster import PODS_PATH, Client, Cluster
from testbed.standins.driver import make_chip
from testbed.standins.kubelet import Kubelet
from testbed.standins.process import MODULE, Process, until
from testbed.standins.rig import NODE, fetch
from testbed.standins.scheduler import LOCK, Json

PENDING_PODS = f"/api/v1/pods?fieldSelector=spec.nodeName%3D{NODE}%2Cstatus.phase%3DPending&resourceVersion=0"
POLL_SECONDS = 0.002
CACHE_SECONDS = 5.1  # a scrape that comes sooner may reuse the daemon's last list of pods
FIRST_METRICS_PORT = 9395
TWO_CALLS = "GetPreferredAllocation and Allocate together"


class CallTimer:
    """Owns a stand-in kubelet and a daemon for each program. The real kubelet must be stopped."""

    def __init__(self, table: Table, programs: Sequence[Program], cluster: Cluster) -> None:
        self._table = table
        self._programs = programs
        self._cluster = cluster
        self._kubelets = {each: Kubelet(cluster.directory / each.directory.name / "kubelet") for each in programs}
        self._addresses = {each: f"127.0.0.1:{port}" for port, each in enumerate(programs, FIRST_METRICS_PORT)}
        self._plugins: dict[Program, Process] = {}
        tls = ssl.create_default_context(cafile=cluster.directory / "ca.pem")
        self._bare_client = Client(tls, cluster.create_plugin_token())
        self._pod_count = 0
        for kubelet in self._kubelets.values():
            kubelet.start()

    def _start_plugins(self) -> None:
        for program, kubelet in self._kubelets.items():
            flags = [f"--kubelet_root={kubelet.directory.parent}", f"--metrics_address={self._addresses[program]}"]
            environment = {**self._cluster.driver.environment, "PYTHONPATH": str(program.directory)}
            self._plugins[program] = self._cluster.launch_plugin(*flags, command=MODULE, **environment)
        until(lambda: all(kubelet.devices for kubelet in self._kubelets.values()))
        until(lambda: len(self._cluster.report()) == len(self._cluster.driver.chips))

    def _stop_plugins(self) -> None:
        for plugin in self._plugins.values():
            plugin.stop()
        until(lambda: not any(kubelet.devices for kubelet in self._kubelets.values()))

    def time_allocate(self, rounds: int) -> None:
        together = self._table.add_row(TWO_CALLS, " ms", "2 × floor")
        alone = self._table.add_row("Allocate alone", " ms")
        release = self._table.add_row("From the reply until the node lock is gone", " ms")
        self._start_plugins()
        for program in take_turns([*self._programs, None], rounds):
            if program is None:
                together[FLOOR].append(self._time_bare_client())
                continue
            kubelet = self._kubelets[program]
            release[program.column].append(self._admit_and_time_release(kubelet))
            together[program.column].append(1000 * (kubelet.prefer_seconds + kubelet.allocate_seconds))
            alone[program.column].append(1000 * kubelet.allocate_seconds)
        self._stop_plugins()

    def measure_large_node(self, chip_count: int, pod_count: int, rounds: int, scrapes: int) -> None:
        size = f"{chip_count} chips and {pod_count:,} pods"
        target = f"{chip_count // 8} × that of 8 chips"
        together = self._table.add_row(f"{size}: {TWO_CALLS}", " ms", target)
        scrape = self._table.add_row(f"{size}: a scrape", " ms")
        memory = self._table.add_row(f"{size}: memory", " MiB", target)
        cpu = self._table.add_row(f"{size}: idle CPU, scraped every {SCRAPE_SECONDS} s", "%", target)

        def time_scrape(program: Program) -> None:
            scrape[program.column].append(time_ms(partial(fetch, f"http://{self._addresses[program]}/metrics")))

        def watch(program: Program) -> None:
            plugin = self._plugins[program]
            fetch_metrics = partial(fetch, f"http://{self._addresses[program]}/metrics")
            cpu[program.column].append(measure_cpu_percent(plugin, scrapes, fetch_metrics))
            memory[program.column].append(plugin.footprint()["rss_mib"])

        self._cluster.driver.plug_in(make_chip("910B3", n, n // 4, n % 4) for n in range(chip_count))
        self._start_plugins()
        self._fill_node(pod_count)
        for program in take_turns(self._programs, rounds):
            kubelet = self._kubelets[program]
            self._admit_and_time_release(kubelet)
            together[program.column].append(1000 * (kubelet.prefer_seconds + kubelet.allocate_seconds))
        with ThreadPoolExecutor() as pool:
            list(pool.map(watch, self._programs))
        for program in take_turns(self._programs, 3 * scrapes):
            time_scrape(program)
            time.sleep(CACHE_SECONDS)
        self._stop_plugins()

    def _admit_and_time_release(self, kubelet: Kubelet) -> float:
        pod = self._assign()
        kubelet.admit(pod)
        milliseconds = time_ms(lambda: until(lambda: not self._cluster.lock(), every=POLL_SECONDS))
        kubelet.remove_pod(pod)
        self._delete(pod)
        return milliseconds

    def _time_bare_client(self) -> float:
        pod = self._assign()
        milliseconds = time_ms(self._list_and_patch)
        self._cluster.annotate_node({LOCK: None})
        self._delete(pod)
        return milliseconds

    def _assign(self) -> Json:
        self._pod_count += 1
        pod = self._cluster.assign(f"timed-{self._pod_count}", self._cluster.ask(1, template=TEMPLATE))
        until(self._list_pending_pods, every=POLL_SECONDS)  # a kubelet learns of the pod from the same cache
        return pod

    def _delete(self, pod: Json) -> None:
        self._cluster.api("DELETE", f"{PODS_PATH}/{pod['metadata']['name']}?gracePeriodSeconds=0")
        until(lambda: not self._list_pending_pods(), every=POLL_SECONDS)

    def _list_pending_pods(self) -> list[Json]:
        return list(self._cluster.api("GET", PENDING_PODS)["items"])

    def _list_and_patch(self) -> None:
        metadata = self._bare_client("GET", PENDING_PODS)["items"][0]["metadata"]
        annotations = {
            "hami.io/bind-phase": "success",
            "hami.io/Ascend910B3-devices-to-allocate": ";",
            "hami.io/Ascend910B3-devices-served": f"{metadata['uid']},1,",
        }
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"], "annotations": annotations}}
        self._bare_client("PATCH", f"{PODS_PATH}/{metadata['name']}", patch)

    def _fill_node(self, pod_count: int) -> None:
        """Of each 100 running pods, 48 hold a slice: three for each of 16 chips."""
        plain = self._cluster.make_pod("plain", self._cluster.ask())
        for number in range(pod_count):
            name = f"filler-{number}"
            if number % 100 < 48:
                physical_id = 16 * (number // 100) + number % 16
                pod = self._cluster.assign(name, self._cluster.ask(physical_id, template=TEMPLATE), lock=False)
                env = {"ASCEND_VISIBLE_DEVICES": str(physical_id), "ASCEND_VNPU_SPECS": TEMPLATE}
                reply = pb.ContainerAllocateResponse(envs=env)
                for kubelet in self._kubelets.values():
                    kubelet.record(pod, "c0", [self._find_free_device(kubelet, physical_id)], reply)
                    kubelet.make_sandbox(pod)
            else:
                pod = self._cluster.create_pod({**plain, "metadata": {"name": name}})
                for kubelet in self._kubelets.values():
                    kubelet.add_pod(pod)
            self._cluster.api("PATCH", f"{PODS_PATH}/{name}/status", {"status": {"phase": "Running"}})

    def _find_free_device(self, kubelet: Kubelet, physical_id: int) -> str:
        uuid = self._cluster.driver.uuid(physical_id)
        taken = {device for entry in kubelet.checkpoint.entries for device in entry.device_ids}
        return next(device for device in kubelet.devices if device.startswith(uuid) and device not in taken)
