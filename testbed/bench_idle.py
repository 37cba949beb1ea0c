"""The part of `make bench` that measures a daemon with nothing to do."""

from __future__ import annotations

import os
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from statistics import median

from ascend_device_plugin import ROUTINE_SEARCH_SECONDS, URGENT_SEARCH_SECONDS
from testbed.bench_calls import IMPORTS, time_ms
from testbed.cluster import METRICS_URL, Cluster
from testbed.process import Process, until
from testbed.rig import fetch
from testbed.scheduler import Json

IDLE_SERVER = f"{IMPORTS}, concurrent.futures as f; s = grpc.server(f.ThreadPoolExecutor()); s.start(); time.sleep(1e6)"
SCRAPE_SECONDS = 15


class ChildWatcher:
    """Owns what was seen of a daemon's short-lived children, which its own figures leave out."""

    def __init__(self, plugin: Process) -> None:
        self._proc = Path(f"/proc/{plugin.popen.pid}")
        until(lambda: not self._list_children())
        self._cpu_seconds_before = self._read_cpu_seconds()
        self._peak_mib_by_pid: dict[str, float] = {}

    def watch(self, seconds: float) -> None:
        """Goes on until no child is left, since only one that has ended counts in its parent's CPU time."""
        end = time.monotonic() + seconds
        while (children := self._list_children()) or time.monotonic() < end:
            for pid in children:
                self._note_peak(pid)
            time.sleep(0.02)

    def show(self, own_cpu_percent: float) -> None:
        count = len(self._peak_mib_by_pid)
        if not count:
            print("  no child looked for more chips in this time")
            return
        cpu_seconds = (self._read_cpu_seconds() - self._cpu_seconds_before) / count
        peak_mib = max(self._peak_mib_by_pid.values())
        print(f"  {count} children looked for more chips: each {cpu_seconds:.2f} s of CPU, up to {peak_mib:.1f} MiB")
        early = own_cpu_percent + 100 * cpu_seconds / URGENT_SEARCH_SECONDS
        late = own_cpu_percent + 100 * cpu_seconds / ROUTINE_SEARCH_SECONDS
        print(f"  plugin with its children: {late:.2f}% of a core, and {early:.2f}% in its first ten minutes")

    def _list_children(self) -> list[str]:
        children = []
        for path in self._proc.glob("task/*/children"):
            with suppress(OSError):  # the thread has ended
                children += path.read_text().split()
        return children

    def _note_peak(self, pid: str) -> None:
        """The last reading counts: until its exec, a child shows its parent's memory."""
        with suppress(OSError):
            if peak := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
                self._peak_mib_by_pid[pid] = int(peak[1]) / 1024

    def _read_cpu_seconds(self) -> float:
        fields = (self._proc / "stat").read_text().rpartition(")")[2].split()
        user_ticks, system_ticks = fields[13:15]
        return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def start_idle_server(cluster: Cluster) -> Process:
    """The floor: a gRPC server that nobody calls."""
    return Process([sys.executable, "-c", IDLE_SERVER], cluster.directory / "idle-server.log")


def watch_idle(cluster: Cluster, plugin: Process, idle_server: Process, scrapes: int) -> None:
    children = ChildWatcher(plugin)
    requests_before = len(cluster.list_plugin_requests())
    plugin_before = plugin.footprint()
    floor_before = idle_server.footprint()
    started = time.monotonic()
    scrape_ms = []
    for _ in range(scrapes):
        children.watch(SCRAPE_SECONDS)
        scrape_ms.append(time_ms(lambda: fetch(METRICS_URL)))
    seconds = time.monotonic() - started

    print(f"idle for {seconds:.0f} s, scraped every {SCRAPE_SECONDS} s in {median(scrape_ms):.0f} ms")
    show_footprint("floor", floor_before, idle_server.footprint(), seconds)
    cpu_percent = show_footprint("plugin alone", plugin_before, plugin.footprint(), seconds)
    children.show(cpu_percent)
    show_requests(cluster.list_plugin_requests()[requests_before:])


def show_footprint(name: str, before: dict[str, float], after: dict[str, float], seconds: float) -> float:
    """Returns the percentage of a core."""
    cpu_percent = 100 * (after["cpu_seconds"] - before["cpu_seconds"]) / seconds
    print(f"  {name}: {after['rss_mib']:.1f} MiB, {cpu_percent:.2f}% of a core")
    return cpu_percent


def show_requests(requests: list[Json]) -> None:
    kinds: Counter[str] = Counter()
    patch_times = []
    for request in requests:
        kind = request["verb"]
        if "resourceVersion=0" in request["requestURI"]:
            kind += " from cache"
        kinds[kind] += 1
        if kind == "patch":
            patch_times.append(datetime.strptime(request["stageTimestamp"], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp())
    gaps = [round(later - earlier, 1) for earlier, later in zip(patch_times, patch_times[1:])]
    print(f"  API requests: {dict(kinds)}; seconds between patches: {gaps}")
