"""What `make bench` measures, and the table that it fills."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

from testbed.standins.driver import PROJECT
from testbed.standins.process import run

T = TypeVar("T")
PROGRAM_FILES = ("ascend_device_plugin.py", "deviceplugin_pb2.py", "deviceplugin_pb2_grpc.py")
MEASURED = "Measured"
FLOOR = "Floor"
TARGET = "Target"


@dataclass(frozen=True)
class Program:
    """A compiled copy of one version of the daemon."""

    column: str
    directory: Path

    @property
    def script(self) -> tuple[str, str]:
        return sys.executable, str(self.directory / PROGRAM_FILES[0])


def copy_program(parent: Path, commit: str = "") -> Program:
    """From the working tree, unless there is a commit."""
    directory = parent / ("earlier" if commit else "current")
    directory.mkdir()
    git = ["git", "-c", f"safe.directory={PROJECT}", "-C", str(PROJECT)]  # root may not own the clone
    for name in PROGRAM_FILES:
        (directory / name).write_text(run(*git, "show", f"{commit}:{name}") if commit else (PROJECT / name).read_text())
    run(sys.executable, "-m", "compileall", directory)
    return Program(commit or MEASURED, directory)


def time_ms(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - started)


def take_turns(players: Sequence[T], rounds: int) -> Iterator[T]:
    """Every other round is in reverse, so that a machine whose speed drifts favors nobody."""
    for number in range(rounds):
        yield from reversed(players) if number % 2 else players


def format_number(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 1 else f"{value:.2g}"


class Table:
    """Owns the samples. A cell shows their median."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._columns = [*(program.column for program in programs), FLOOR]
        self._rows: dict[str, tuple[str, str, Mapping[str, Sequence[float]]]] = {}

    def add_row(self, figure: str, unit: str, target: str = "") -> dict[str, list[float]]:
        """Returns the row's samples by column, for the caller to fill."""
        samples: dict[str, list[float]] = defaultdict(list)
        self._rows[figure] = (unit, target, samples)
        return samples

    def format(self) -> str:
        lines = [f"| {' | '.join(['Figure', *self._columns, TARGET])} |", "|---" * (len(self._columns) + 2) + "|"]
        for figure, (unit, target, samples) in self._rows.items():
            cells = {column: f"{format_number(median(values))}{unit}" for column, values in samples.items()}
            row = [figure, *(cells.get(column, "") for column in self._columns), target]
            lines.append(f"| {' | '.join(row)} |".replace("  ", " "))
        return "\n".join(lines)
