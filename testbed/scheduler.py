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
CHIP_MIB = {"Ascend310P": 21527}


class Ask(NamedTuple):
    """One container and its booking: whole chips, unless it has a template or a soft slice's quota."""

    uuids: Sequence[str]
    template: str = ""
    quota_mib: int = 0
    cores: int = 0
    init: bool = False


def make_pod(name: str, node: str, word: str, asks: Sequence[Ask], *, assigned: bool = True) -> Json:
    """A pod whose containers c0, c1, ... print their env. List init containers first."""
    spec: Json = {"nodeName": node, "containers": [], "terminationGracePeriodSeconds": 0}
    slots, details = "", []
    for number, ask in enumerate(asks):
        container: Json = {"name": f"c{number}", "image": IMAGE, "imagePullPolicy": "Never"}
        container["command"] = ["sh", "-c", "env" if ask.init else "env; exec sleep 2147483647"]
        if ask.uuids:
            container["resources"] = {"limits": {f"huawei.com/{word}": str(len(ask.uuids))}}
        spec.setdefault("initContainers" if ask.init else "containers", []).append(container)
        memory = ask.quota_mib or TEMPLATE_MIB.get(ask.template) or CHIP_MIB.get(word, 65536)
        slots += "".join(f"{uuid},{word},{memory},{ask.cores}:" for uuid in ask.uuids) + ";"
        fields = {"temp": ask.template, "memory": ask.quota_mib, "core": ask.cores}
        details += [{"UUID": uuid, **{key: value for key, value in fields.items() if value}} for uuid in ask.uuids]
    annotations = {
        f"hami.io/{word}-devices-allocated": slots,
        f"hami.io/{word}-devices-to-allocate": slots,
        f"huawei.com/{word}": json.dumps(details, separators=(",", ":")),
        "hami.io/bind-phase": "allocating",
        "hami.io/bind-time": str(int(time.time())),
        "hami.io/vgpu-node": node,
    }
    if any(ask.quota_mib and not ask.template for ask in asks):
        annotations["huawei.com/vnpu-mode"] = "hami-core"
    metadata = {"name": name, "namespace": "default", "annotations": annotations if assigned else {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def format_lock(name: str, age_seconds: float = 0) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(time.time() - age_seconds))},default,{name}"
