"""Builds the simulated libdcmi.so and changes its state while a daemon uses it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from testbed.scheduler import Ask

PROJECT = Path(__file__).resolve().parent.parent
DRIVER_DIRECTORY = "usr/local/Ascend/driver"
DRIVER_VERSION = "25.5.1"  # the library's, unless set_driver gives another
EVERY_VNPU = 65535  # destroying the vNPU with this ID destroys all on its chip
Chip = dict[str, Any]


def describe_model(name: str) -> Chip:
    if name.startswith("310B"):
        return {"ddr_mib": 11577, "product": "Atlas 200I A2", "pcie": "", "fail_vnpu": -8255}
    if name.startswith("310"):
        return {"ddr_mib": 21527, "product": "Atlas 300I Duo"}
    if name.startswith("Ascend950"):
        return {"hbm_mib": 98304}
    if re.fullmatch("910(Pro|Premium)?[ABC]", name):
        return {"hbm_mib": 32768, "ddr_mib": 15039}
    if name == "910B4":
        return {"hbm_mib": 32768}
    return {"hbm_mib": 65536}


def make_uuid(name: str, physical_id: int) -> str:
    digest = hashlib.sha1(f"{name} {physical_id}".encode()).hexdigest()
    words = "-".join(digest[start : start + 8] for start in range(0, 40, 8))
    return f"DDIE-{words}" if name.startswith("Ascend950") else words.upper()


def make_chip(name: str, physical_id: int, card: int, device: int = 0, **more: object) -> Chip:
    """A healthy chip with a made-up UUID. Further keys:

    health, codes   the health value, and fault codes in hex
    absent          the kernel lacks it: a process that loads the library meanwhile never sees it
    down            the kernel has it, but it is not ready: an init meanwhile leaves it out
    dead            it has no heartbeat: it stays listed, answers only health 3, and adds 3 s to every init
    busy            refuses to switch device-share
    pcie, numa      its PCIe address ("" for none), and that address's NUMA node
    hang            the call that hangs for 60 s, or "all"
    fail_<call>     the code that this call returns

    The calls are chip_info, chip_info_v2, die, pcie, product, health, errorcode, hbm, ddr, utilization, temperature,
    power, vnpu, destroy and share.
    """
    identity = {"physical_id": physical_id, "card": card, "device": device, "name": name}
    identity["uuid"] = make_uuid(name, physical_id)
    first_on_card = physical_id - device if name.startswith("310") else physical_id  # a Duo's chips share an address
    bus = {"pcie": f"0000:{(0xA0 + first_on_card) % 256:02x}:00.0", "numa": first_on_card // 4}
    figures = {"used_mib": 3000 + physical_id, "utilization": 7, "celsius": 41, "deciwatts": 935}
    return {**identity, **bus, **describe_model(name), **figures, **more}


PRESETS = {
    "310B": [make_chip("310B1", 0, 0)],
    "310P Duo": [make_chip("310P3", n, 32768 if n < 4 else 49152, n % 2) for n in (2, 3, 6, 7)],
    "910": [make_chip("910ProB", n, n) for n in range(8)],
    "910B": [make_chip("910B3", n, n) for n in range(8)],
    "910B Box16": [make_chip("910B2", n, n) for n in range(16)],
    "910C": [make_chip("Ascend910", n, n // 2, n % 2) for n in range(16)],
    "950": [make_chip("Ascend950DT", n, n) for n in range(8)],
}


def build() -> Path:
    """Compile the library, once for each source and $CC. Returns a directory laid out as the driver's."""
    source = PROJECT / "testbed/libdcmi.c"
    cc = os.environ.get("CC", "cc")
    target = PROJECT / "build" / f"driver-{hashlib.sha1(cc.encode() + source.read_bytes()).hexdigest()[:12]}"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            common = Path(scratch, "out/lib64/common")
            driver = Path(scratch, "out/lib64/driver")
            common.mkdir(parents=True)
            driver.mkdir()
            compiler = [*cc.split(), "-shared", "-fPIC", "-O2", "-Wall", "-Wextra"]
            helper = b"int securec_version(void) { return 1; }"
            subprocess.run([*compiler, "-o", f"{common}/libc_sec.so", "-xc", "-"], input=helper, check=True)
            subprocess.run([*compiler, "-o", f"{driver}/libdcmi.so", source, f"-L{common}", "-lc_sec"], check=True)
            try:
                common.parent.parent.rename(target)
            except OSError:
                if not target.exists():  # otherwise a parallel test was quicker
                    raise
    return target


class Driver:
    """The simulated hardware of one node. Owns the state directory."""

    def __init__(self, host_root: Path, state: Path, chips: Iterable[Mapping[str, Any]]) -> None:
        self.state = state
        self._host_root = host_root
        home = host_root / DRIVER_DIRECTORY
        shutil.copytree(build(), home, dirs_exist_ok=True)
        self.environment = {"SIMULATED_DCMI": str(state), "LD_LIBRARY_PATH": f"{home}/lib64/driver:{home}/lib64/common"}
        self.chips: dict[int, Chip] = {}
        self.plug_in(chips)

    def _write(self, name: str, values: Mapping[str, object]) -> None:
        scratch = self.state / f".{name}"
        scratch.write_text("".join(f"{key} {value}\n" for key, value in values.items()))
        scratch.rename(self.state / name)

    def plug_in(self, chips: Iterable[Mapping[str, Any]]) -> None:
        """Start afresh with these chips."""
        shutil.rmtree(self.state, ignore_errors=True)
        self.state.mkdir(parents=True)
        self.chips = {chip["physical_id"]: dict(chip) for chip in chips}
        for physical_id in self.chips:
            self.set(physical_id)

    def set(self, physical_id: int, **changes: object) -> None:
        """Change a chip. make_chip lists the keys."""
        self.chips[physical_id].update(changes)
        self._write_numa_node(self.chips[physical_id])
        self._write(f"chip{physical_id}", self.chips[physical_id])

    def _write_numa_node(self, chip: Chip) -> None:
        if self._host_root.resolve() == Path("/") or not chip.get("pcie"):  # the real /sys is not ours to write
            return
        device = self._host_root / "sys/bus/pci/devices" / chip["pcie"]
        device.mkdir(parents=True, exist_ok=True)
        (device / "numa_node.new").write_text(f"{chip['numa']}\n")
        (device / "numa_node.new").rename(device / "numa_node")

    def set_driver(self, **settings: object) -> None:
        """Replace the driver's own settings:

        load_ms, init_ms   how long loading the library and each init take
        single_die         a 910C die may be used without the other one of its module
        version            the driver's version
        hang, fail_<call>  as for a chip: load (hang only), init, version, list, chip_count, logic_id, physical_id, slot
        """
        self._write("driver", settings)

    def uuid(self, physical_id: int) -> str:
        return str(self.chips[physical_id]["uuid"])

    def ask(self, *physical_ids: int, **assignment: Any) -> Ask:
        """A container that is assigned these chips."""
        return Ask([self.uuid(physical_id) for physical_id in physical_ids], **assignment)

    def create_vnpu(self, physical_id: int, template: str, used: int = 0, vnpu_id: int | None = None) -> int:
        """As Ascend Docker Runtime would: it takes the chip's lowest free ID, unless given EVERY_VNPU."""
        if vnpu_id is None:
            vnpu_id = min(frozenset(range(100 + 16 * physical_id, 116 + 16 * physical_id)) - self.vnpus())
        self._write(f"vnpu{vnpu_id}", {"chip": physical_id, "template": template, "used": used})
        return vnpu_id

    def remove_vnpu(self, vnpu_id: int) -> None:
        (self.state / f"vnpu{vnpu_id}").unlink()

    def vnpus(self) -> frozenset[int]:
        return frozenset(int(path.name[4:]) for path in self.state.glob("vnpu*"))

    def shared(self) -> frozenset[int]:
        return frozenset(int(path.name[5:]) for path in self.state.glob("share*"))

    def _read_log(self, name: str) -> list[tuple[int, str]]:
        path = self.state / name
        lines = path.read_text() if path.exists() else ""
        return [(int(pid), entry) for pid, entry in re.findall(r"(\d+) (.*)\n", lines)]

    def log(self) -> list[str]:
        """Every process's "init", "init again" (without a new load), "overlap", "share N" and "destroy N"."""
        return [entry for _, entry in self._read_log("log")]

    def changes(self) -> list[str]:
        """The log without the inits, whose number depends on how often the plugin has looked for more chips."""
        return [entry for entry in self.log() if not entry.startswith("init")]

    def init_pids(self) -> list[int]:
        """The process that made each init."""
        return [pid for pid, entry in self._read_log("log") if entry.startswith("init")]

    def count_mcu_messages(self, pid: int, physical_id: int) -> int:
        """How often this process asked a 950 for its health."""
        return self._read_log("mcu").count((pid, f"health {physical_id}"))
