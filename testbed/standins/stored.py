"""Records what a release stores on a node, and lays a record out on a fresh node.

With each release, run `python -m testbed.standins.stored COMMIT VERSION` once. It writes these to tests/data/VERSION:
    node.json      the node's annotations and labels
    pods.json      the pods, by name
    replies.json   the entries of the kubelet's checkpoint, with each reply decoded
    files.json     the plugin's files by path, with null for a directory
    trial.txt      the trial's report, if the release has a trial
"""

from __future__ import annotations

import json
import signal
import sys
import time
from pathlib import Path
from typing import Any

from google.protobuf import json_format

import deviceplugin_pb2 as pb
from testbed.standins.checkpoint import Entry
from testbed.standins.driver import PRESETS, PROJECT
from testbed.standins.process import until
from testbed.standins.rig import Rig
from testbed.standins.scheduler import Json

CHIPS = PRESETS["910B"]
SMALL = "vir05_1c_16g"
LARGE = "vir10_3c_32g"
ROOT = "$NODE"  # stands for the simulated node's directory
OWN_DIRECTORIES = ("kubelet/device-plugins/ascend-device-plugin", "host/usr/local/hami-*")
UNKNOWN_FLAG = 2  # the exit code
LISTING_SECONDS = 7  # in which a daemon lists each chip's vNPUs; a release without marks gives no sign of that


def run_pods(rig: Rig) -> None:
    """Leaves a pod in each state that a later release has to understand, and the daemon killed."""
    rig.run_pod("template", rig.ask(0, template=SMALL))
    rig.run_pod("soft", rig.ask(1, quota_mib=4096, cores=30))
    rig.run_pod("whole", rig.ask(4))
    rig.run_pod("gone", rig.ask(5, template=LARGE))
    rig.driver.create_vnpu(0, SMALL, used=1)
    rig.driver.create_vnpu(5, LARGE, used=1)
    time.sleep(LISTING_SECONDS)
    rig.delete_pod("gone")

    half_served = rig.assign("half-served", rig.ask(2), rig.ask(3, template=LARGE))
    rig.kubelet.add_pod(half_served)
    ids = rig.kubelet.choose(1)
    reply = rig.kubelet.allocate(ids)
    rig.plugin.stop(signal.SIGKILL)
    rig.kubelet.record(half_served, "c0", ids, reply)


def read_files(rig: Rig) -> dict[str, str | None]:
    """But for libvnpu.so, which is a copy of the simulated node's."""
    tops = [top for pattern in OWN_DIRECTORIES for top in rig.directory.glob(pattern)]
    paths = sorted(path for top in tops for path in [top, *top.rglob("*")] if path.name != "libvnpu.so")
    return {str(path.relative_to(rig.directory)): None if path.is_dir() else path.read_text() for path in paths}


def format_entry(entry: Entry) -> Json:
    reply = json_format.MessageToDict(entry.decode_reply(), preserving_proto_field_name=True)
    return {**vars(entry), "reply": reply}


def record(commit: str, target: Path) -> None:
    with Rig(CHIPS) as rig:
        rig.command = rig.check_out(commit)
        rig.enable_soft_slicing()
        rig.start_plugin()
        until(lambda: len(rig.driver.shared()) == len(CHIPS))
        run_pods(rig)
        stored = {
            "node": {"annotations": rig.node_annotations(), "labels": rig.api.node_labels()},
            "pods": {name: rig.pod(name) for name in ("template", "soft", "whole", "half-served")},
            "replies": [format_entry(entry) for entry in rig.kubelet.checkpoint.entries],
            "files": read_files(rig),
        }
        target.mkdir(exist_ok=True)
        for name, content in stored.items():
            text = json.dumps(content, indent=1).replace(str(rig.directory), ROOT)
            (target / f"{name}.json").write_text(text + "\n")
        trial = rig.launch_plugin("--trial")
        if trial.wait() != UNKNOWN_FLAG:
            notice = "This report was made by the SIMULATED driver of testbed/, not by hardware.\n\n"
            (target / "trial.txt").write_text(notice + trial.log().replace(str(rig.directory), ROOT))


def restore(rig: Rig, source: Path) -> dict[str, Json]:
    """Returns the pods by name. Those that ran have a process again. The driver's vNPUs are the caller's to make."""

    def read(name: str) -> Any:
        return json.loads((source / f"{name}.json").read_text().replace(ROOT, str(rig.directory)))

    rig.annotate_node(read("node")["annotations"])
    rig.api.label_node(read("node")["labels"], manager="ascend-device-plugin")
    pods = {name: rig.api.create_pod(pod) for name, pod in read("pods").items()}
    for pod in pods.values():
        rig.kubelet.add_pod(pod)
        if pod["status"]["phase"] == "Running":
            rig.kubelet.make_sandbox(pod)
    for entry in read("replies"):
        reply = json_format.ParseDict(entry["reply"], pb.ContainerAllocateResponse())
        rig.kubelet.checkpoint.add(Entry(**{**entry, "reply": reply.SerializeToString()}))
    for name, content in read("files").items():
        if content is None:
            (rig.directory / name).mkdir(parents=True, exist_ok=True)
        else:
            (rig.directory / name).write_text(content)
    return pods


if __name__ == "__main__":
    record(sys.argv[1], PROJECT / "tests/data" / sys.argv[2])
