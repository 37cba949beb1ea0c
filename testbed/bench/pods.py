"""The part of `make bench` that starts real pods under the real kubelet."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

from testbed.bench.node import SLICES_PER_CHIP, TEMPLATE
from testbed.bench.table import FLOOR, Program, Table, take_turns
from testbed.cluster.cluster import Cluster
from testbed.standins.process import until
from testbed.standins.scheduler import LOCK


def time_bursts(table: Table, programs: Sequence[Program], cluster: Cluster, pod_count: int, rounds: int) -> None:
    """Pods that are each bound as soon as the node lock is free."""
    seconds = table.add_row(f"Burst of {pod_count} pods, from the first lock to the last release", " s")
    requests = table.add_row("API requests for each pod of the burst", "")
    for program in take_turns(programs, rounds):
        cluster.start_plugin(command=program.script)
        requests_before = len(cluster.list_plugin_requests())
        seconds[program.column].append(time_burst(cluster, pod_count))
        for number in range(pod_count):
            cluster.read_env(f"burst-{number}")  # it fails unless the pod runs
        requests[program.column].append((len(cluster.list_plugin_requests()) - requests_before) / pod_count)
        cluster.delete_pods()
        if program == programs[-1]:
            seconds[FLOOR].append(time_burst_without_npus(cluster, pod_count))
        cluster.reset()


def time_burst(cluster: Cluster, pod_count: int) -> float:
    started = time.monotonic()
    for number in range(pod_count):
        cluster.assign(f"burst-{number}", cluster.ask(number // SLICES_PER_CHIP, template=TEMPLATE))
    until(lambda: not cluster.lock(), every=0.005)
    return time.monotonic() - started


def time_burst_without_npus(cluster: Cluster, pod_count: int) -> float:
    def is_admitted(name: str) -> bool:
        return name in cluster.list_device_ids()

    started = time.monotonic()
    for number in range(pod_count):
        cluster.assign(f"plain-{number}", cluster.ask())
        until(partial(is_admitted, f"plain-{number}"), every=0.015)
        cluster.annotate_node({LOCK: None})
    return time.monotonic() - started
