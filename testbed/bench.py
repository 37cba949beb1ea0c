"""`make bench`: speed and footprint against the real API server, each figure beside its floor."""

from __future__ import annotations

import argparse
import json
import os
import stat
import sys
import time
from dataclasses import dataclass

from testbed.bench_calls import CallTimer
from testbed.bench_idle import start_idle_server, watch_idle
from testbed.bench_pods import count_update_failures, time_burst
from testbed.cluster import Cluster
from testbed.driver import PRESETS, PROJECT, make_chip
from testbed.process import MODULE, SCRIPT, Process

PARTS = ("burst", "updates", "standalone", "start", "allocate", "idle", "scale", "reactions")


@dataclass(frozen=True)
class Counts:
    burst_pods: int
    surge_update_pods: int
    plain_update_pods: int  # so many of these fail that fewer will do
    starts: int
    allocations: int
    standalone_allocations: int
    scrapes: int  # one every 15 s
    scale_starts: int
    scale_allocations: int
    scale_scrapes: int


FULL = Counts(
    burst_pods=32,
    surge_update_pods=200,
    plain_update_pods=50,
    starts=15,
    allocations=200,
    standalone_allocations=1000,
    scrapes=8,
    scale_starts=5,
    scale_allocations=40,
    scale_scrapes=2,
)
QUICK = Counts(
    burst_pods=4,
    surge_update_pods=12,
    plain_update_pods=6,
    starts=2,
    allocations=20,
    standalone_allocations=100,
    scrapes=1,
    scale_starts=2,
    scale_allocations=3,
    scale_scrapes=1,
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="small counts, only to see that the parts run")
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part}: choose from {', '.join(PARTS)}")
    return arguments


def measure_standalone(cluster: Cluster, timer: CallTimer, counts: Counts) -> None:
    timer.stop_plugin()
    cluster.driver.plug_in(PRESETS["910C"])
    for name in ["davinci_manager", *(f"davinci{physical_id}" for physical_id in cluster.driver.chips)]:
        os.mknod(f"/dev/{name}", stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)  # the sandbox's own /dev
    timer.time_standalone_allocate(counts.standalone_allocations)
    timer.time_standalone_allocate(counts.standalone_allocations, "--pass_device_specs")
    timer.stop_plugin()
    cluster.driver.plug_in(PRESETS["910B"])


def measure_scale(cluster: Cluster, timer: CallTimer, idle_server: Process, counts: Counts) -> None:
    for chip_count, pod_count in ((16, 100), (160, 1000)):
        print(f"\n{chip_count} chips, {pod_count} pods")
        timer.stop_plugin()
        cluster.driver.plug_in(make_chip("910B3", n, n // 4, n % 4) for n in range(chip_count))
        timer.time_start("from bytecode", MODULE, counts.scale_starts)
        timer.fill_node(pod_count)
        plugin = timer.start_plugin()
        timer.time_allocate(counts.scale_allocations)
        watch_idle(cluster, plugin, idle_server, counts.scale_scrapes)


def start_reactions(cluster: Cluster) -> Process:
    command = [sys.executable, "-m", "testbed.reactions"]
    return Process(command, cluster.directory / "reactions.log", {**os.environ, "PYTHONPATH": str(PROJECT)})


def show_reactions(reactions: Process) -> None:
    status = reactions.popen.wait()
    print(f"\nreactions, with stand-ins for the kubelet and the API server\n{reactions.log()}", end="")
    if status:
        raise SystemExit(f"the reactions ended with status {status}")


def measure_with_stand_in(cluster: Cluster, parts: list[str], counts: Counts) -> None:
    cluster.stop("kubelet", "containerd", "kube-controller-manager", "kube-scheduler")
    timer = CallTimer(cluster)
    idle_server = start_idle_server(cluster)
    if "standalone" in parts:
        measure_standalone(cluster, timer, counts)
    if "start" in parts:
        timer.time_start("from bytecode", MODULE, counts.starts)
        timer.time_start("as a script", SCRIPT, counts.starts)
    plugin = timer.start_plugin()
    if "allocate" in parts:
        timer.time_allocate(counts.allocations)
        print(f"the node object has {len(json.dumps(cluster.node(), separators=(',', ':')))} bytes")
    # The reactions mostly wait, so they run beside the remaining parts.
    reactions = start_reactions(cluster) if "reactions" in parts else None
    if "idle" in parts:
        watch_idle(cluster, plugin, idle_server, counts.scrapes)
    if "scale" in parts:
        measure_scale(cluster, timer, idle_server, counts)
    if reactions:
        show_reactions(reactions)


def main() -> None:
    arguments = parse_arguments()
    parts = arguments.parts or list(PARTS)
    counts = QUICK if arguments.quick else FULL
    started = time.monotonic()
    cluster = Cluster()
    kubernetes = cluster.node()["status"]["nodeInfo"]["kubeletVersion"]
    print(f"Python {sys.version.split()[0]}, Kubernetes {kubernetes}, {os.cpu_count()} cores, {os.uname().machine}")
    print("The NPUs are simulated: 8 chips, and 16 in standalone mode. docs/performance.md has the targets.\n")
    cluster.apply_manifest(PROJECT / "daemonset.yaml")
    cluster.driver.plug_in(PRESETS["910B"])
    if "burst" in parts:
        time_burst(cluster, counts.burst_pods)
    if "updates" in parts:
        count_update_failures(cluster, counts.surge_update_pods, counts.plain_update_pods)
    measure_with_stand_in(cluster, parts, counts)
    print(f"\nall this took {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
