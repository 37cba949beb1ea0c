"""Runs the unmodified daemon, and waits for things to happen."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from testbed.standins.driver import PROJECT
from testbed.standins.forking import Fork

T = TypeVar("T")
SCRIPT = (sys.executable, str(PROJECT / "ascend_device_plugin.py"))
MODULE = (sys.executable, "-m", "ascend_device_plugin")  # the same, from cached bytecode


def until(condition: Callable[[], T | None], seconds: float = 30, every: float = 0.02) -> T:
    """The first true result of `condition`."""
    end = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"not true after {seconds} s: {condition}")
        time.sleep(every)
    return result


def run(*command: str | Path, stdin: str = "", **options: Any) -> str:
    """A command's output. If it fails, the error holds all that it printed."""
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"{command} exited {result.returncode}:\n{result.stdout}{result.stderr}")
    return str(result.stdout)


class Process:
    """A child process with its output in a file. Owns that process."""

    def __init__(
        self,
        command: Sequence[str],
        log_file: Path,
        environment: Mapping[str, str] | None = None,
        *,
        fork: bool = False,
    ) -> None:
        """With `fork`, the command must be `python -c`."""
        self._log_file = log_file
        self.started_at = time.monotonic()
        self.popen: subprocess.Popen[bytes] | Fork
        with log_file.open("wb") as output:
            if fork:
                self.popen = Fork(command[2], command[3:], log_file, environment or {})
                return
            self.popen = subprocess.Popen(
                command, env=environment, cwd=log_file.parent, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    def wait_for_log(self, pattern: str) -> str:
        """The first line that matches."""
        return until(lambda: re.search(f"^.*{pattern}.*$", self.log(), re.MULTILINE))[0]

    def wait(self) -> int:
        return self.popen.wait(40)

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.popen.send_signal(number)
        return self.wait()

    def footprint(self) -> dict[str, float]:
        proc = Path(f"/proc/{self.popen.pid}")
        status = dict(re.findall(r"(\w+):\s+(\d+)", (proc / "status").read_text()))
        ticks = sum(map(int, (proc / "stat").read_text().rpartition(")")[2].split()[11:13]))
        return {
            "rss_mib": int(status["VmRSS"]) / 1024,
            "peak_mib": int(status["VmHWM"]) / 1024,
            "threads": int(status["Threads"]),
            "descriptors": len(os.listdir(proc / "fd")),
            "cpu_seconds": ticks / os.sysconf("SC_CLK_TCK"),
        }
