"""Runs the daemon with its choice of pod replaced by chance. Only its gate then protects a pod."""

from __future__ import annotations

import random
from collections.abc import Iterable

import ascend_device_plugin as plugin

chance = random.Random(1)


def list_one_by_chance(pods: Iterable[plugin.Pod], model: plugin.Model, *_: object) -> list[plugin.PendingContainer]:
    """Any NPU container of any Pending pod. With one candidate, the daemon has nothing to rank or to wait for."""
    containers = [plugin.PendingContainer(pod, each, False) for pod in pods for each in pod.npu_containers(model)]
    return [chance.choice(containers)] if containers else []


if __name__ == "__main__":
    vars(plugin)[plugin.list_candidates.__name__] = list_one_by_chance
    plugin.EventRecorder.REPEAT_SECONDS = 1.0  # thousands of remembered events would look like a leak
    vars(plugin).update(GATE_PATIENCE_SECONDS=1.0, GATE_REVIEW_SECONDS=0.2)  # and so would thousands of shut gates
    plugin.run()
