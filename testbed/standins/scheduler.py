"""Writes pods as HAMi's scheduler leaves them after a bind."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]
LOCK = "hami.io/mutex.lock"
IMAGE = "localhost/busybox:test"
TEMPLATE_MIB = {"vir01": 3072, "vir02": 6144, "vir04": 12288, "vir05_1c_16g": 16384, "vir10_3c_32g": 32768}
CHIP_MIB = {"Ascend310P": 21527, "Ascend910B4": 32768, "Ascend950DT": 98304}


class Ask(NamedTuple):
    """One container and its assignment: whole chips, unless it has a template or a soft slice's quota."""

    uuids: Sequence[str]
    template: str = ""
    quota_mib: int = 0
    cores: int = 0
    init: bool = False


def make_container(name: str, common_word: str, ask: Ask) -> Json:
    command = "env" if ask.init else "env; exec sleep 2147483647"
    container: Json = {"name": name, "image": IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", command]}
    if ask.uuids:
        container["resources"] = {"limits": {f"huawei.com/{common_word}": str(len(ask.uuids))}}
    return container


def format_assignment(common_word: str, asks: Sequence[Ask], hami: str) -> dict[str, str]:
    """HAMi 2.9 gives `memory` for soft slices only. 2.10 and 2.11 always do."""
    groups = ""
    details = []
    for ask in asks:
        memory = ask.quota_mib or TEMPLATE_MIB.get(ask.template) or CHIP_MIB.get(common_word, 65536)
        groups += "".join(f"{uuid},{common_word},{memory},{ask.cores}:" for uuid in ask.uuids) + ";"
        fields = {"temp": ask.template, "memory": ask.quota_mib if hami == "2.9" else memory, "core": ask.cores}
        present = {key: value for key, value in fields.items() if value}
        details += [{"UUID": uuid, **present} for uuid in ask.uuids]
    return {
        f"hami.io/{common_word}-devices-allocated": groups,
        f"hami.io/{common_word}-devices-to-allocate": groups,
        f"huawei.com/{common_word}": json.dumps(details, separators=(",", ":")),
    }


def choose_mode(asks: Sequence[Ask], hami: str) -> str:
    """A soft slice needs the mode before 2.11. That release writes it only on a pod that limits its cores."""
    if any(ask.cores for ask in asks):
        return "hami-core"
    if hami != "2.11" and any(ask.quota_mib and not ask.template for ask in asks):
        return "hami-core"
    return ""


def make_pod(
    name: str,
    node: str,
    common_word: str,
    asks: Sequence[Ask],
    *,
    assigned: bool = True,
    hami: str = "2.9",
    mode: str = "",
) -> Json:
    """A pod whose containers c0, c1, ... print their env. List init containers first.

    `hami` is the scheduler's release, and `mode` the user's huawei.com/vnpu-mode.
    """
    spec: Json = {"nodeName": node, "containers": [], "terminationGracePeriodSeconds": 0}
    for number, ask in enumerate(asks):
        kind = "initContainers" if ask.init else "containers"
        spec.setdefault(kind, []).append(make_container(f"c{number}", common_word, ask))
    annotations = {
        **format_assignment(common_word, asks, hami),
        "hami.io/bind-phase": "allocating",
        "hami.io/bind-time": str(int(time.time())),
        "hami.io/vgpu-node": node,
    }
    mode = mode or choose_mode(asks, hami)
    if mode:
        annotations["huawei.com/vnpu-mode"] = mode
    metadata = {"name": name, "namespace": "default", "annotations": annotations if assigned else {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def format_time(age_seconds: float = 0, fraction: str = "") -> str:
    return time.strftime(f"%Y-%m-%dT%H:%M:%S{fraction}Z", time.gmtime(time.time() - age_seconds))


def format_lock(name: str, age_seconds: float = 0, fraction: str = "") -> str:
    """HAMi 2.11 adds a fraction of a second, such as ".123456789"."""
    return f"{format_time(age_seconds, fraction)},default,{name}"
