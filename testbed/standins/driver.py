"""Builds the simulated libdcmi.so and changes its state while a daemon uses it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import stat
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from testbed.standins.scheduler import Ask

PROJECT = Path(__file__).resolve().parents[2]
DRIVER_DIRECTORY = "usr/local/Ascend/driver"
DRIVER_VERSION = "25.5.1"  # the library's, unless set_driver gives another
EVERY_VNPU = 65535  # destroying the vNPU with this ID destroys all on its chip
Chip = dict[str, Any]

CHIP_CALLS = "chip_info chip_info_v2 die pcie product health errorcode hbm ddr utilization temperature power"
CHIP_CALLS += " vnpu destroy share"
DRIVER_CALLS = "init version list chip_count logic_id physical_id slot die_policy"
COUNTER = struct.Struct("24sQ")  # a call's name and its count
PCI_DEVICE_IDS = {"310P": 0xD500, "310": 0xD100, r"910B\d": 0xD802, "910": 0xD801, "Ascend910": 0xD803, "": 0xD806}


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
    on_bus          although it is absent, the PCI bus shows it
    down            the kernel has it, but it is not ready: an init meanwhile leaves it out
    dead            it has no heartbeat: it stays listed, answers only health 3, and adds 3 s to every init
    busy            refuses to switch device-share
    pcie, numa      its PCIe address ("" for none), and that address's NUMA node
    hang            the calls that hang for 60 s, with spaces between them, or "all"
    abort, segfault the calls that end the process in that way, in the same form
    slow_<call>     how many milliseconds this call takes
    fail_<call>     the code that this call returns

    CHIP_CALLS names the calls.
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
    source = PROJECT / "testbed/standins/libdcmi.c"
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


def write_pci_device(directory: Path, vendor: int, device: int, device_class: int, numa: object = -1) -> None:
    """An entry of /sys/bus/pci/devices."""
    directory.mkdir(parents=True, exist_ok=True)
    files = {"numa_node": numa, "device": f"{device:#06x}", "class": f"{device_class:#08x}", "vendor": f"{vendor:#06x}"}
    for name, value in files.items():
        (directory / "new").write_text(f"{value}\n")
        (directory / "new").rename(directory / name)


class Driver:
    """The simulated hardware of one node. Owns the state directory, and the chips' entries in /dev and /sys."""

    def __init__(self, host_root: Path, state: Path, chips: Iterable[Mapping[str, Any]]) -> None:
        self.state = state
        self.dev = host_root / "dev"  # where the kernel makes device nodes
        self._pci = host_root / "sys/bus/pci/devices"
        self._is_sandbox = host_root.resolve() == Path("/")
        if self._is_sandbox and "NPU_SANDBOX" not in os.environ:
            raise RuntimeError("only inside testbed/cluster/sandbox.sh may the simulated driver be installed under /")
        self._is_loaded = True
        self._nodes: frozenset[str] = frozenset()
        self._pci_entries: dict[str, tuple[int, object]] = {}  # the device ID and NUMA node of each address
        home = host_root / DRIVER_DIRECTORY
        self._libraries = home / "lib64"
        shutil.copytree(build(), home, dirs_exist_ok=True)
        (home / "lib64/driver/libdcmi.so").chmod(0o755)  # whatever the umask
        self.environment = {"SIMULATED_DCMI": str(state), "LD_LIBRARY_PATH": f"{home}/lib64/driver:{home}/lib64/common"}
        self.environment["SIMULATED_MANAGER"] = str(self.dev / "davinci_manager")
        self.chips: dict[int, Chip] = {}
        self.plug_in(chips)

    def _write(self, name: str, values: Mapping[str, object]) -> None:
        scratch = self.state / f".{name}"
        scratch.write_text("".join(f"{key} {value}\n" for key, value in values.items()))
        scratch.rename(self.state / name)

    def move_libraries(self, directory: Path) -> None:
        """Leave libdcmi.so and what it needs only in this directory, as a 310B board has them in /usr/lib64."""
        directory.mkdir(parents=True, exist_ok=True)
        for library in list(self._libraries.rglob("*.so")):
            library.rename(directory / library.name)
        shutil.rmtree(self._libraries)

    def plug_in(self, chips: Iterable[Mapping[str, Any]]) -> None:
        """Start afresh with these chips."""
        shutil.rmtree(self.state, ignore_errors=True)
        self.state.mkdir(parents=True)
        self.chips = {chip["physical_id"]: dict(chip) for chip in chips}
        calls = f"{CHIP_CALLS} {DRIVER_CALLS}".split()
        (self.state / "calls").write_bytes(b"".join(COUNTER.pack(call.encode(), 0) for call in calls))
        for physical_id, chip in self.chips.items():
            self._write(f"chip{physical_id}", chip)
        self._nodes = frozenset(name for name in self._nodes if (self.dev / name).exists())
        self.set_loaded(True)

    def set(self, physical_id: int, **changes: object) -> None:
        """Change a chip. make_chip lists the keys."""
        self.chips[physical_id].update(changes)
        self._write(f"chip{physical_id}", self.chips[physical_id])
        self._show_chips()

    def set_loaded(self, is_loaded: bool) -> None:
        """Load or unload the kernel's modules. Without them there is no device node, but the PCI bus stays."""
        self._is_loaded = is_loaded
        self._show_chips()

    def _show_chips(self) -> None:
        self._show_device_nodes()
        if not self._is_sandbox:  # its /sys is not ours to write
            self._show_pci_entries()

    def _list_device_nodes(self) -> frozenset[str]:
        if not self.chips or not self._is_loaded:
            return frozenset()
        numbers = [physical_id for physical_id, chip in self.chips.items() if not chip.get("absent")]
        if any(chip["name"].startswith("Ascend950") for chip in self.chips.values()):  # named by logic ID
            numbers = list(range(len(numbers)))
        return frozenset(["davinci_manager", *(f"davinci{number}" for number in numbers)])

    def _show_device_nodes(self) -> None:
        """Empty files. In the sandbox each is /dev/null under another name, since containers get only real nodes."""
        nodes = self._list_device_nodes()
        for name in self._nodes - nodes:
            (self.dev / name).unlink(missing_ok=True)
        for name in sorted(nodes - self._nodes):
            self.dev.mkdir(parents=True, exist_ok=True)
            if self._is_sandbox and not (self.dev / name).exists():
                os.mknod(self.dev / name, stat.S_IFCHR, os.stat("/dev/null").st_rdev)
            (self.dev / name).touch()
            (self.dev / name).chmod(0o666)
        self._nodes = nodes

    def _show_pci_entries(self) -> None:
        entries = {}
        for chip in self.chips.values():
            if chip.get("pcie") and (chip.get("on_bus") or not chip.get("absent")):
                device = next(device for name, device in PCI_DEVICE_IDS.items() if re.match(name, chip["name"]))
                entries[chip["pcie"]] = (device, chip["numa"])
        for address in self._pci_entries.keys() - entries.keys():
            shutil.rmtree(self._pci / address, ignore_errors=True)
        for address, (device, numa) in entries.items() - self._pci_entries.items():
            write_pci_device(self._pci / address, 0x19E5, device, 0x120000, numa)
        self._pci_entries = entries

    def set_driver(self, **settings: object) -> None:
        """Replace the driver's own settings:

        load_ms, init_ms   how long loading the library and each init take
        single_die         a 910C die may be used without the other one of its module
        version            the driver's version

        Also hang, abort, segfault, slow_<call> and fail_<call>, as for a chip. DRIVER_CALLS names the calls; `load`
        can hang or crash too.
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

    def turn_share_on(self, physical_id: int) -> None:
        (self.state / f"share{physical_id}").touch()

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

    def count_calls(self) -> Counter[str]:
        """How often each call has begun since plug_in, in all processes together."""
        counters = COUNTER.iter_unpack((self.state / "calls").read_bytes())
        return Counter({name.rstrip(b"\0").decode(): count for name, count in counters if count})

    def count_mcu_messages(self, pid: int, physical_id: int) -> int:
        """How often this process asked a 950 for its health."""
        return self._read_log("mcu").count((pid, f"health {physical_id}"))
