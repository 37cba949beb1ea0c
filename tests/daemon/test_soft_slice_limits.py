"""A soft slice never runs without its limits: the loader would skip a library that it cannot find or load."""

import pytest

from testbed.standins.process import until
from tests.allocation import SMALL, SOFT_HOME, expect_refusal, mounts_of, sliced, whole

PRELOAD = "/hami-vnpu-core/libvnpu.so\n"
X86_64 = b"\x3e\0"
AARCH64 = b"\xb7\0"


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.set_constants(TICK_SECONDS=0.1)
    rig.enable_soft_slicing()
    return rig


def for_another_cpu(library):
    """Bytes 18 and 19 of an ELF file name its machine."""
    return library[:18] + (X86_64 if library[18:20] == AARCH64 else AARCH64) + library[20:]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_bytes(content)
    path.with_suffix(".part").replace(path)


def is_soft_slicing_on(rig):
    return rig.node_annotations()["hami-vnpu-core"] == "true"


def run_soft_slice(rig):
    reply = rig.admit(rig.assign("slice", rig.ask(0, quota_mib=1000)))["c0"]
    until(lambda: not rig.lock())
    return reply


def read_mounted(rig, reply, container_path, name=""):
    host_path, _ = mounts_of(reply)[container_path]
    return (rig.host / host_path.lstrip("/") / name).read_bytes()


@pytest.mark.parametrize("place", ["image", "host"])
def test_library_for_another_cpu_disables_soft_slicing_and_nothing_else(rig, place):
    library = rig.assets / "libvnpu.so"
    foreign = for_another_cpu(library.read_bytes())
    library.unlink()
    put(library if place == "image" else rig.host / SOFT_HOME / "libvnpu.so", foreign)
    daemon = rig.start_plugin()
    assert not is_soft_slicing_on(rig)
    assert "CPU" in daemon.wait_for_log("WARNING .*libvnpu.so")
    expect_refusal(rig, rig.assign("slice", rig.ask(0, quota_mib=1000)), "soft slic")
    assert rig.run_pod("whole", rig.ask(1)) == [whole(1)]
    assert rig.run_pod("template", rig.ask(2, template=SMALL)) == [sliced(2, SMALL)]


def test_soft_slicing_begins_once_the_library_is_for_this_cpu(rig):
    library = rig.assets / "libvnpu.so"
    native = library.read_bytes()
    put(library, for_another_cpu(native))
    rig.start_plugin()
    assert not is_soft_slicing_on(rig)
    put(library, native)
    until(lambda: is_soft_slicing_on(rig) and rig.offer(0)[2])
    assert read_mounted(rig, run_soft_slice(rig), "/hami-vnpu-core", "libvnpu.so") == native


def test_library_for_another_cpu_does_not_replace_the_one_of_a_running_slice(rig):
    """Each new process in that container loads the library from the host again."""
    library = rig.assets / "libvnpu.so"
    native = library.read_bytes()
    rig.start_plugin()
    reply = run_soft_slice(rig)
    rig.plugin.stop()
    put(library, for_another_cpu(native))
    rig.start_plugin()
    assert read_mounted(rig, reply, "/hami-vnpu-core", "libvnpu.so") == native


@pytest.mark.parametrize("place", ["image", "host"])
@pytest.mark.parametrize(
    "content",
    [b"/usr/local/hami-vnpu-core/libvnpu.so\n", b"/hami-vnpu-core/libvnpu.so\r\n", b"", None],
    ids=["the-hosts-path", "carriage-return", "empty", "absent"],
)
def test_container_preloads_the_library_whatever_file_came_with_it(rig, place, content):
    (rig.assets / "ld.so.preload").unlink(missing_ok=True)
    if content is not None:
        put((rig.assets if place == "image" else rig.host / SOFT_HOME) / "ld.so.preload", content)
    rig.start_plugin()
    reply = run_soft_slice(rig)
    assert read_mounted(rig, reply, "/etc/ld.so.preload") == PRELOAD.encode()
    assert read_mounted(rig, reply, "/hami-vnpu-core", "libvnpu.so") == (rig.assets / "libvnpu.so").read_bytes()


def test_container_that_is_not_root_can_read_the_preload_file(rig):
    put(rig.host / SOFT_HOME / "ld.so.preload", PRELOAD.encode())
    (rig.host / SOFT_HOME / "ld.so.preload").chmod(0o600)
    rig.start_plugin()
    host_path, read_only = mounts_of(run_soft_slice(rig))["/etc/ld.so.preload"]
    assert (rig.host / host_path.lstrip("/")).stat().st_mode & 0o444 == 0o444
    assert read_only


def test_container_that_is_not_root_can_read_the_library(rig):
    rig.enable_soft_slicing()
    library = rig.host / SOFT_HOME / "libvnpu.so"
    library.parent.mkdir(0o700, parents=True)
    library.write_bytes((rig.assets / "libvnpu.so").read_bytes())
    library.chmod(0o640)
    rig.start_plugin()
    assert (library.stat().st_mode & 0o004, library.parent.stat().st_mode & 0o001) == (0o004, 0o001)
