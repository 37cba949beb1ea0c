"""Shorthands for the tests: first those for the pure functions, then those for a simulated node."""

import socket
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import ascend_device_plugin as plugin
import deviceplugin_pb2 as pb
from testbed.standins.apiserver import merge_patch
from testbed.standins.driver import PROJECT
from testbed.standins.scheduler import make_pod

DATA = Path(__file__).parent / "data"
HEALTHY = ({"Healthy"}, True, 4)  # Rig.offer of a 910B3
UNHEALTHY = ({"Unhealthy"}, False, 0)
QUICK_HEALTH = {"Driver.HEALTH_POLL_SECONDS": 0.2, "TICK_SECONDS": 0.1, "RECOVERY_SECONDS": 0.2}
BOTH_MODES = pytest.mark.parametrize("mode", [[], ["--standalone"]], ids=["scheduler", "standalone"])


def load_config(text=None, nodes="", node_name="npu-node-a", standalone=False):
    text = (PROJECT / "config.yaml").read_text() if text is None else text
    devices = None if standalone else plugin.find_document(text, "devices.yaml", "vnpus", ["device-config.yaml"])
    return plugin.parse_config(devices, plugin.find_document(nodes, "nodes.yaml", "nodes", []), node_name)


MODEL = plugin.choose_model(load_config(), ["910B3"])


def node_entry(text):
    return f"nodes: [{{name: npu-node-a, {text}}}]"


def chip(number, name="910B3", per_card=1):
    card_id, device_id = divmod(number, per_card)
    return plugin.Chip(card_id, device_id, number, number, number, f"U{number}", name, f"{name}-Ascend-V1", "", None)


def snapshot_of(chips, config=None, library=plugin.SoftLibrary.QUOTA, cordon=""):
    """A node whose chips are all healthy and, if the config asks for soft slicing, has this library."""
    config = config or load_config()
    model = plugin.choose_model(config, [plugin.get_model_name(config, chips[0].name)])
    hardware = plugin.Hardware(tuple(chips), chips_down=0, driver_version="25.5.1", can_slice=True)
    statuses = [plugin.ChipStatus(each, details=plugin.ChipDetails(plugin.DeviceShare.ON, vnpus=())) for each in chips]
    library = library if config.settings.soft_slicing else None
    return plugin.build_snapshot(config, model, hardware, statuses, library, cordon)


def pod(name, *asks, assigned=True, hami="2.9", mode="", **patch):
    """Its UID is its name."""
    raw = make_pod(name, "npu-node-a", "Ascend910B3", asks, assigned=assigned, hami=hami, mode=mode)
    return plugin.parse_pod(merge_patch(merge_patch(raw, {"metadata": {"uid": name}}), patch))


def checkpoint_of(replies):
    """From the env of each reply, by "<pod UID>/<container>"."""
    checkpoint = {}
    for name, env in replies.items():
        key = tuple(name.split("/"))
        reply = plugin.parse_reply(pb.ContainerAllocateResponse(envs=env))
        checkpoint[key] = plugin.CheckpointEntry(*key, MODEL.resource, ["id"], reply)
    return checkpoint


def records_of(replies, running_uids):
    return plugin.NodeRecords(list(checkpoint_of(replies).values()), running_uids)


def kubelet(*listed, served=()):
    """It lists the pods with these names."""
    return plugin.KubeletState(checkpoint_of(dict.fromkeys(served, {})), {f"default/{name}" for name in listed}, 34)


def plan(new_pod, snapshot, container=0):
    """What one NPU container of a new pod gets."""
    pending = plugin.PendingContainer(new_pod, new_pod.npu_containers(MODEL)[container], False)
    return plugin.plan_allocation(pending, snapshot, allows_templates=True)


def stays(condition, seconds):
    """Whether the condition holds throughout: the only way to see that something does not happen."""
    end = time.monotonic() + seconds
    while time.monotonic() < end and condition():
        time.sleep(0.02)
    return condition()


@contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(path))
        other.listen()
        yield


def make_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o755)


def make_host_files(rig, *paths):
    for path in paths:
        make_file(rig.host / path.lstrip("/"))


def count_reports(rig):
    return sum(request.startswith("PATCH /api/v1/nodes/") for request in rig.api.requests)
