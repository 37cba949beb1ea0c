"""Shorthands for the tests that run --check or the trial, or ask the probes."""

import re

from testbed.standins.rig import fetch

SECTIONS = ["Node", "Offer", "Containers", "vNPUs that would be destroyed", "Chips", "Findings"]  # in any order
QUICK_TRIAL = {"Trial.CHIP_SECONDS": 4}  # how long it waits for a call that hangs


def check(process, code, *patterns):
    """The output of a --check that exits with this code, and has a line that starts with each pattern."""
    assert process.wait() == code
    output = process.log()
    assert [pattern for pattern in patterns if not re.search(f"^{pattern}", output, re.MULTILINE)] == []
    return output


def list_findings(output, *levels):
    return [line for line in output.splitlines() if line.partition(" ")[0] in levels]


def find_row(output, uuid):
    """A chip's row in the table."""
    return next(line for line in output.splitlines() if re.match(r"\d+ ", line) and uuid in line)


def update_allocatable(rig):
    """As the kubelet does every few seconds."""
    allocatable = {rig.kubelet.resource: str(len(rig.kubelet.healthy()))}
    rig.api.update(rig.api.node_path, {"status": {"allocatable": allocatable}})


def run_check(rig, code, *patterns, flags=()):
    """Run --check beside the daemon, on a node whose status is up to date."""
    update_allocatable(rig)
    mode = ["--standalone"] if rig.standalone else []
    return check(rig.launch_plugin("--check", *mode, *flags), code, *patterns)


def list_warnings(rig, *flags):
    return list_findings(run_check(rig, 0, flags=flags), "warn")


def status_of(rig, path):
    return fetch(f"http://{rig.metrics_address}{path}")[0]


def read_report(process):
    assert process.wait() == 0
    first, *others, last = re.findall("^== (.*) ==$", process.log(), re.MULTILINE)
    assert (first, sorted(others), last) == ("Driver calls", sorted(SECTIONS), "Verdict")
    return process.log()


def run_trial(rig, *flags):
    return read_report(rig.launch_plugin("--trial", *flags))


def read_section(report, title):
    return report.partition(f"== {title} ==\n")[2].partition("\n== ")[0]


def list_missing_rows(text, *patterns):
    return [pattern for pattern in patterns if not re.search(f"^{pattern}$", text, re.MULTILINE)]
