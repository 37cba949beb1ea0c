"""Starts daemons as forks of a process that has imported the daemon, since the imports are most of a test's CPU time.

A fork runs the same code, with the same sockets, signals and ctypes. But /proc shows neither its flags nor its
environment, and the loader has already read LD_LIBRARY_PATH.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

from testbed.standins.driver import DRIVER_DIRECTORY, PROJECT

# The loader resolves a relative path at each load. A daemon runs in its rig's directory, so it gets that rig's driver.
LIBRARY_PATH = f"host/{DRIVER_DIRECTORY}/lib64/driver:host/{DRIVER_DIRECTORY}/lib64/common"


@cache
def start_fork_server() -> None:
    multiprocessing.set_forkserver_preload(["ascend_device_plugin", __name__])
    with mock.patch.dict(os.environ, {"PYTHONPATH": str(PROJECT), "LD_LIBRARY_PATH": LIBRARY_PATH}, clear=True):
        multiprocessing.forkserver.ensure_running()


def run_in_fork(program: str, arguments: Sequence[str], log_file: Path, environment: Mapping[str, str]) -> None:
    os.chdir(log_file.parent)
    with log_file.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    grpc_settings = {name: value for name, value in os.environ.items() if name.startswith("GRPC_")}  # by the import
    os.environ.clear()
    os.environ.update({**grpc_settings, **environment})
    sys.argv = ["-c", *arguments]
    # --check cannot see the flags of a fork, and must not take those of another test's daemon instead.
    with mock.patch("ascend_device_plugin.find_running_daemon", return_value=None):
        exec(program, {"__name__": "__main__"})


class Fork:
    """`python -c program`, with the methods of subprocess.Popen that the tests use. Owns that process."""

    def __init__(self, program: str, arguments: Sequence[str], log_file: Path, environment: Mapping[str, str]) -> None:
        start_fork_server()
        self.args = [program, *arguments]
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=run_in_fork, args=(program, arguments, log_file, environment))
        self._process.start()
        self.pid = int(self._process.pid or 0)

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float) -> int:
        self._process.join(timeout)
        code = self.poll()
        if code is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)
