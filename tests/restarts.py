"""Shorthands for the tests in which the daemon looks for chips, and exits to be restarted."""

from contextlib import suppress
from pathlib import Path

from testbed.standins.process import until
from tests.helpers import stays

PATIENCE_SECONDS = 120  # each search and each restart is a new process, which is slow on a busy machine
QUICK_SEARCH = {"FIRST_SEARCH_SECONDS": 0.5, "MAX_SEARCH_SECONDS": 2}
RESTART_CODE = 3


def restart_on_request(rig, *flags):
    """Do the kubelet's or systemd's part: once the daemon has asked for a restart, launch it with these flags."""
    assert rig.plugin.popen.wait(PATIENCE_SECONDS) == RESTART_CODE
    rig.plugin = rig.launch_plugin(*flags)
    return rig.plugin


def keeps_running(process, seconds):
    return stays(lambda: process.popen.poll() is None, seconds)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def list_searches(rig):
    """The daemons' children that have begun an init."""
    daemons = {process.popen.pid for process in rig.processes}
    return [pid for pid in rig.driver.init_pids() if pid not in daemons]


def wait_for_searches(rig, count):
    """Until this many more have begun. All but the last have then been acted on."""
    total = len(list_searches(rig)) + count
    until(lambda: len(list_searches(rig)) >= total, PATIENCE_SECONDS)


def has_child(process):
    for path in Path(f"/proc/{process.popen.pid}/task").glob("*/children"):
        with suppress(OSError):  # the thread has ended
            if path.read_text():
                return True
    return False


def starts_no_search(rig, seconds):
    """Whether the daemon has no child for this long. On a busy machine, a child needs longer to reach its init."""
    before = list_searches(rig)
    return stays(lambda: not has_child(rig.plugin) and list_searches(rig) == before, seconds)
