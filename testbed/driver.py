"""Builds the simulated libdcmi.so and changes its state while a daemon uses it."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from testbed.scheduler import Ask

PROJECT = Path(__file__).resolve().parent.parent
DRIVER_FOLDER = "usr/local/Ascend/driver"
Chip = dict[str, Any]


def make_chip(name: str, physical_id: int, card: int, device: int = 0, **more: object) -> Chip:
    """A healthy chip with a made-up UUID. Further keys that the library reads:

    health, codes   the health value, and fault codes in hex
    down            missing at the next dcmi_init
    busy            refuses to switch device-share
    hang            the call that hangs for 60 s, or "all"
    fail_<call>     the code that this call returns
    """
    digest = hashlib.sha1(f"{name} {physical_id}".encode()).hexdigest().upper()
    uuid = "-".join(digest[n : n + 8] for n in range(0, 40, 8))
    memory = {"ddr_mib": 21527, "product": "Atlas 300I Duo"} if name.startswith("310") else {"hbm_mib": 65536}
    figures = {"used_mib": 3000 + physical_id, "utilization": 7, "celsius": 41, "deciwatts": 935}
    identity = {"physical_id": physical_id, "card": card, "device": device, "name": name, "uuid": uuid}
    return {**identity, **memory, **figures, **more}


PRESETS = {
    "310P Duo": [make_chip("310P3", n, 32768 if n < 4 else 49152, n % 2) for n in (2, 3, 6, 7)],
    "910B": [make_chip("910B3", n, n) for n in range(8)],
    "910C": [make_chip("Ascend910", n, n // 2, n % 2) for n in range(16)],
}


def build() -> Path:
    """Compile the library, once for each source and $CC. Returns a folder laid out as the driver's."""
    source, cc = PROJECT / "testbed/libdcmi.c", os.environ.get("CC", "cc")
    target = PROJECT / "build" / f"driver-{hashlib.sha1(cc.encode() + source.read_bytes()).hexdigest()[:12]}"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            common, driver = Path(scratch, "out/lib64/common"), Path(scratch, "out/lib64/driver")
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
    """The simulated hardware of one node. Owns the state folder."""

    def __init__(self, host_root: Path, state: Path, chips: Iterable[Mapping[str, Any]]) -> None:
        self.state, home = state, host_root / DRIVER_FOLDER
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
        self._write("board", {"last_chip": max(self.chips, default=0)})
        for physical_id in self.chips:
            self.set(physical_id)

    def set(self, physical_id: int, **changes: object) -> None:
        self.chips[physical_id].update(changes)
        self._write(f"chip{physical_id}", self.chips[physical_id])

    def set_driver(self, **settings: object) -> None:
        """Replace the driver's own settings: fail_init, init_ms, and hang="init"."""
        self._write("driver", settings)

    def uuid(self, physical_id: int) -> str:
        return str(self.chips[physical_id]["uuid"])

    def ask(self, *physical_ids: int, **booking: Any) -> Ask:
        """A container that is booked on these chips."""
        return Ask([self.uuid(physical_id) for physical_id in physical_ids], **booking)

    def create_vnpu(self, physical_id: int, template: str, used: int = 0) -> int:
        """As Ascend Docker Runtime would: it takes the chip's lowest free ID."""
        vnpu_id = min(frozenset(range(100 + 16 * physical_id, 116 + 16 * physical_id)) - self.vnpus())
        self._write(f"vnpu{vnpu_id}", {"template": template, "used": used})
        return vnpu_id

    def vnpus(self) -> frozenset[int]:
        return frozenset(int(path.name[4:]) for path in self.state.glob("vnpu*"))

    def shared(self) -> frozenset[int]:
        return frozenset(int(path.name[5:]) for path in self.state.glob("share*"))

    def log(self) -> list[str]:
        return (self.state / "log").read_text().splitlines() if (self.state / "log").exists() else []
