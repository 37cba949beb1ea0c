"""The parts of `make bench` that need no real API server: each program runs on a simulated node of its own."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import deviceplugin_pb2 as pb
from testbed.bench.table import FLOOR, Program, Table, take_turns, time_ms
from testbed.standins.driver import PRESETS, make_chip
from testbed.standins.kubelet import StartError
from testbed.standins.process import run, until
from testbed.standins.rig import Rig
from testbed.standins.scheduler import Json

IMPORTS = "import os, time, grpc, yaml, google.protobuf.descriptor_pool, google.protobuf.internal.builder"
AS_IN_THE_IMAGE = (sys.executable, "-c", "import ascend_device_plugin; ascend_device_plugin.run()")
TEMPLATE = "vir05_1c_16g"
SLICES_PER_CHIP = 4
RECORDED_PODS = 100


@contextmanager
def open_rigs(programs: Sequence[Program], chips: Iterable[Mapping[str, Any]]) -> Iterator[dict[Program, Rig]]:
    with ExitStack() as stack:
        rigs = {program: stack.enter_context(Rig(chips)) for program in programs}
        for program, rig in rigs.items():
            rig.environment["PYTHONPATH"] = str(program.directory)
        yield rigs


def time_empty_call(rig: Rig) -> float:
    return time_ms(partial(rig.kubelet.plugin.GetDevicePluginOptions, pb.Empty(), timeout=10))


def time_one_start(rig: Rig, command: Sequence[str]) -> float:
    rig.command = command
    plugin = rig.start_with_metrics()
    milliseconds = 1000 * (rig.kubelet.listed_at - plugin.started_at)
    plugin.stop()
    until(lambda: not rig.kubelet.count_streams() and not rig.kubelet.devices)
    return milliseconds


def time_start(table: Table, programs: Sequence[Program], rounds: int) -> None:
    from_bytecode = table.add_row("Start until the first device list, from bytecode", " ms", "2.5 × floor")
    as_script = table.add_row("Start until the first device list, as a script", " ms")
    with open_rigs(programs, PRESETS["910B"]) as rigs:
        for program in take_turns(programs, rounds):
            from_bytecode[FLOOR].append(time_ms(partial(run, sys.executable, "-c", f"{IMPORTS}; os._exit(0)")))
            from_bytecode[program.column].append(time_one_start(rigs[program], AS_IN_THE_IMAGE))
            as_script[program.column].append(time_one_start(rigs[program], program.script))
    as_script[FLOOR] = from_bytecode[FLOOR]


def time_standalone(table: Table, programs: Sequence[Program], rounds: int, *flags: str) -> None:
    allocate = table.add_row("Standalone Allocate" + "".join(f", with `{flag}`" for flag in flags), " ms")
    with open_rigs(programs, PRESETS["910C"]) as rigs:
        for rig in rigs.values():
            rig.start_plugin("--standalone", *flags)
        for program in take_turns(programs, rounds):
            kubelet = rigs[program].kubelet
            device_ids = kubelet.prefer(2, kubelet.healthy())
            allocate[FLOOR].append(time_empty_call(rigs[program]))  # just after Allocate, its log line would slow this
            kubelet.allocate(device_ids)
            allocate[program.column].append(1000 * kubelet.allocate_seconds)


def time_one_gate(rig: Rig, pod: Json) -> float | None:
    """It includes the stand-in's writing of the checkpoint. None if the reply has no gate."""
    kubelet = rig.kubelet
    kubelet.add_pod(pod)
    device_ids = kubelet.choose(1)
    reply = kubelet.allocate(device_ids)
    replied_at = time.perf_counter()
    kubelet.record(pod, "c0", device_ids, reply)
    gate = kubelet.find_gate(pod)
    if gate is None:
        return None
    with suppress(StartError):  # the kubelet counts it
        kubelet.start_container(pod, "c0")
    return 1000 * (time.perf_counter() - replied_at)


def time_gates(table: Table, programs: Sequence[Program], rounds: int) -> None:
    """A version without gates has no figures."""
    figure = f"From the reply until the gate is open, with {RECORDED_PODS} pods in the checkpoint"
    usual = table.add_row(figure, " ms")
    worst = table.add_row(f"The same, the worst of {rounds:,}", " ms")
    held_back = table.add_row(f"Sound pods that a gate held back, of {rounds:,}", "", "0")
    spare_chip = RECORDED_PODS // SLICES_PER_CHIP
    with open_rigs(programs, [make_chip("910B3", n, n) for n in range(spare_chip + 1)]) as rigs:
        for rig in rigs.values():
            rig.start_plugin()
            for number in range(RECORDED_PODS):
                rig.run_pod(f"job-{number}", rig.ask(number // SLICES_PER_CHIP, template=TEMPLATE))
        for program in take_turns(programs, rounds):
            rig = rigs[program]
            milliseconds = time_one_gate(rig, rig.assign("timed", rig.ask(spare_chip)))
            if milliseconds is not None:
                usual[program.column].append(milliseconds)
                held_back[program.column] = [rig.kubelet.starts_held_back]
            wait_for_release(rig)
            rig.delete_pod("timed")
    worst.update({column: [max(samples)] for column, samples in usual.items()})


def wait_for_release(rig: Rig) -> None:
    until(lambda: not rig.lock(), every=0.002)
