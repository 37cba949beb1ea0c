"""`make bench`: speed and footprint, printed as the table of docs/contributing.md."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from testbed.bench.calls import CallTimer
from testbed.bench.idle import watch_idle
from testbed.bench.node import time_gates, time_standalone, time_start
from testbed.bench.pods import time_bursts
from testbed.bench.reactions import time_reactions
from testbed.bench.table import Program, Table, copy_program
from testbed.cluster.cluster import Cluster
from testbed.standins.driver import PRESETS, PROJECT

PARTS = ("start", "idle", "standalone", "gate", "burst", "allocate", "scale", "reactions")


@dataclass(frozen=True)
class Counts:
    starts: int
    idle_scrapes: int  # one every 15 s
    local_calls: int
    bursts: int
    burst_pods: int
    allocations: int
    scale: int  # how many times 16 chips and 100 pods
    scale_allocations: int
    scale_scrapes: int


FULL = Counts(
    starts=30,
    idle_scrapes=4,
    local_calls=1000,
    bursts=3,
    burst_pods=32,
    allocations=200,
    scale=10,
    scale_allocations=40,
    scale_scrapes=2,
)
QUICK = Counts(
    starts=1,
    idle_scrapes=1,
    local_calls=50,
    bursts=1,
    burst_pods=2,
    allocations=10,
    scale=1,
    scale_allocations=3,
    scale_scrapes=1,
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--against", metavar="COMMIT", help="also measure this commit, in turns")
    parser.add_argument("--quick", action="store_true", help="small counts, only to see that the parts run")
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part}: choose from {', '.join(PARTS)}")
    return arguments


def measure_on_simulated_nodes(
    table: Table, programs: Sequence[Program], parts: Collection[str], counts: Counts
) -> None:
    if "start" in parts:
        time_start(table, programs, counts.starts)
    if "idle" in parts:
        watch_idle(table, programs, counts.idle_scrapes)
    if "standalone" in parts:
        time_standalone(table, programs, counts.local_calls)
        time_standalone(table, programs, counts.local_calls, "--pass_device_specs")
    if "gate" in parts:
        time_gates(table, programs, counts.local_calls)


def measure_in_cluster(table: Table, programs: Sequence[Program], parts: Collection[str], counts: Counts) -> None:
    cluster = Cluster()
    print(f"Kubernetes {cluster.node()['status']['nodeInfo']['kubeletVersion']}")
    cluster.apply_manifest(PROJECT / "daemonset.yaml")
    cluster.driver.plug_in(PRESETS["910B"])
    if "burst" in parts:
        time_bursts(table, programs, cluster, counts.burst_pods, counts.bursts)
    cluster.stop("kubelet", "containerd", "kube-controller-manager", "kube-scheduler")
    timer = CallTimer(table, programs, cluster)
    if "allocate" in parts:
        timer.time_allocate(counts.allocations)
    if "scale" in parts:
        timer.measure_large_node(16 * counts.scale, 100 * counts.scale, counts.scale_allocations, counts.scale_scrapes)
    cluster.stop("kube-apiserver", "etcd")


def main() -> None:
    arguments = parse_arguments()
    parts = set(arguments.parts or PARTS)
    counts = QUICK if arguments.quick else FULL
    started = time.monotonic()
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores, {os.uname().machine}. The NPUs are simulated.")
    with tempfile.TemporaryDirectory() as scratch:
        programs = [copy_program(Path(scratch))]
        if arguments.against:
            programs.append(copy_program(Path(scratch), arguments.against))
        table = Table(programs)
        try:
            measure_on_simulated_nodes(table, programs, parts, counts)
            if parts & {"burst", "allocate", "scale"}:
                measure_in_cluster(table, programs, parts, counts)
            if "reactions" in parts:
                time_reactions(table)
        finally:
            print(f"\n{table.format()}\n\nThis took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
