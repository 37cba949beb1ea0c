"""The part of `make bench` that measures daemons with nothing to do. They all run side by side."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testbed.bench.node import IMPORTS, open_rigs
from testbed.bench.table import FLOOR, Program, Table
from testbed.standins.driver import DRIVER_DIRECTORY, PRESETS
from testbed.standins.process import Process, until

IDLE_SERVER = f"{IMPORTS}, concurrent.futures as f; s = grpc.server(f.ThreadPoolExecutor()); s.start(); time.sleep(1e6)"
SCRAPE_SECONDS = 15
SETTLE_SECONDS = 3


def read_cpu_seconds(process: Process) -> float:
    """With that of its children that have ended. For its own, the steps of 10 ms in /proc are too coarse."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(process.popen.pid, ctypes.byref(clock))
    fields = Path(f"/proc/{process.popen.pid}/stat").read_text().rpartition(")")[2].split()
    return time.clock_gettime(clock.value) + sum(map(int, fields[13:15])) / os.sysconf("SC_CLK_TCK")


def measure_cpu_percent(process: Process, scrapes: int, scrape: Callable[[], object] = lambda: None) -> float:
    before = read_cpu_seconds(process)
    started = time.monotonic()
    for _ in range(scrapes):
        scrape()
        time.sleep(SCRAPE_SECONDS)
    return 100 * (read_cpu_seconds(process) - before) / (time.monotonic() - started)


class IdleWatch:
    """Owns the table's rows. Each method watches one new daemon, from its first device list."""

    def __init__(self, table: Table, scrapes: int) -> None:
        self._scrapes = scrapes
        self._minutes = scrapes * SCRAPE_SECONDS / 60
        self._memory = table.add_row("Memory, from bytecode", " MiB", "52 MiB")
        self._script_memory = table.add_row("Memory, as a script", " MiB")
        self._cpu = table.add_row("Idle CPU in the first minute, with no scraper", "%", "0.5%")
        self._scraped_cpu = table.add_row(
            f"Idle CPU in the first minute, scraped every {SCRAPE_SECONDS} s", "%", "0.5%"
        )
        self._driver_calls = table.add_row("Driver calls a minute, with no scraper", "")
        self._requests = table.add_row("API requests a minute, with no scraper", "")
        self._cpu_without_driver = table.add_row("Idle CPU on a node with no driver", "%", "0.1%")

    def watch_alone(self, program: Program) -> None:
        with open_rigs([program], PRESETS["910B"]) as rigs:
            rig = rigs[program]
            plugin = rig.start_with_metrics()
            calls_before = rig.driver.count_calls()
            requests_before = len(rig.api.requests)
            self._cpu[program.column].append(measure_cpu_percent(plugin, self._scrapes))
            calls = rig.driver.count_calls() - calls_before
            self._driver_calls[program.column].append(sum(calls.values()) / self._minutes)
            self._requests[program.column].append((len(rig.api.requests) - requests_before) / self._minutes)

    def watch_scraped(self, program: Program, as_script: bool) -> None:
        with open_rigs([program], PRESETS["910B"]) as rigs:
            rig = rigs[program]
            if as_script:
                rig.command = program.script
            plugin = rig.start_with_metrics()
            percent = measure_cpu_percent(plugin, self._scrapes, lambda: rig.scrape("ascend_device_plugin_build_info"))
            self._scraped_cpu[program.column].append(percent)
            memory = self._script_memory if as_script else self._memory
            memory[program.column].append(plugin.footprint()["rss_mib"])

    def watch_without_driver(self, program: Program) -> None:
        with open_rigs([program], []) as rigs:
            rig = rigs[program]
            shutil.rmtree(rig.host / DRIVER_DIRECTORY)
            plugin = rig.launch_plugin("--standalone", f"--metrics_address={rig.metrics_address}")
            plugin.wait_for_log("no Ascend driver")
            time.sleep(SETTLE_SECONDS)
            self._cpu_without_driver[program.column].append(measure_cpu_percent(plugin, self._scrapes))

    def watch_floor(self, directory: Path) -> None:
        """A gRPC server that nobody calls."""
        server = Process([sys.executable, "-c", IDLE_SERVER], directory / "idle-server.log")
        try:
            until(lambda: server.footprint()["threads"] > 1)
            time.sleep(SETTLE_SECONDS)
            self._cpu[FLOOR] = self._scraped_cpu[FLOOR] = [measure_cpu_percent(server, self._scrapes)]
            self._memory[FLOOR] = self._script_memory[FLOOR] = [server.footprint()["rss_mib"]]
        finally:
            server.stop()


def watch_idle(table: Table, programs: Sequence[Program], scrapes: int) -> None:
    watch = IdleWatch(table, scrapes)
    with ThreadPoolExecutor(4 * len(programs) + 1) as pool:
        jobs = [pool.submit(watch.watch_floor, programs[0].directory)]
        for program in programs:
            jobs.append(pool.submit(watch.watch_alone, program))
            jobs.append(pool.submit(watch.watch_scraped, program, as_script=False))
            jobs.append(pool.submit(watch.watch_scraped, program, as_script=True))
            jobs.append(pool.submit(watch.watch_without_driver, program))
        for job in jobs:
            job.result()
