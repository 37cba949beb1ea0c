"""Each way to install the program gives one that serves a pod. These tests download packages."""

import functools
import glob
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from ascend_device_plugin import __version__
from testbed.standins.driver import PROJECT
from testbed.standins.process import run, until

PROGRAM = ["ascend_device_plugin.py", "deviceplugin_pb2.py", "deviceplugin_pb2_grpc.py"]
DEPLOYMENT = [
    "config.yaml",
    "daemonset.yaml",
    "daemonset-standalone.yaml",
    "Dockerfile",
    "Makefile",
    "charts/ascend-device-plugin/Chart.yaml",
    "charts/ascend-device-plugin/files/alerts.yaml",
]
OLDEST = [
    f"{name}=={floor}"
    for name, floor in re.findall(r'"(grpcio|protobuf|PyYAML)>=([\d.]+)"', (PROJECT / "pyproject.toml").read_text())
]
ARM64_TOOLS = ["qemu-aarch64-static", "aarch64-linux-gnu-gcc"]
OFFLINE = ["--no-index", "--find-links=wheels", "-r", "requirements.txt"]
NO_NETWORK = ["unshare", "--map-root-user", "--net"]
NO_INDEX = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull}


def find_python(version):
    """One that is installed, else one from conda-forge. A version of "3" means the newest there."""
    own = PROJECT / f"build/python-{version}"
    for path in [
        shutil.which(f"python{version}"),
        *glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin/python")),
    ]:
        if path and version != "3" and os.system(f"{path} -c '' 2> /dev/null") == 0:
            return path
    if not own.exists():
        conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
        assert conda, f"install Python {version}, or micromamba to fetch it"
        run(conda, "create", "-y", "-q", "-p", own, "--override-channels", "-c", "conda-forge", f"python={version}")
    return own / "bin/python"


def make_environment(directory, python, *requirements, **options):
    run(python, "-m", "venv", directory / "venv")
    run(directory / "venv/bin/pip", "install", *requirements, cwd=directory, **options)
    return directory / "venv/bin"


def assert_serves_a_pod(rig, *command, find_driver=True):
    rig.command = [str(word) for word in command]
    del rig.environment["PYTHONPATH"]
    if find_driver:  # by starting itself anew, which an emulated process cannot
        del rig.environment["LD_LIBRARY_PATH"]
    daemon = rig.start_with_metrics()
    rig.restart_kubelet()
    until(rig.kubelet.healthy)
    expected = [{"ASCEND_VISIBLE_DEVICES": "3", "ASCEND_VNPU_SPECS": "vir05_1c_16g"}]
    assert rig.run_pod("job", rig.ask(3, template="vir05_1c_16g")) == expected
    assert rig.scrape("hami_vgpu_memory_limit_bytes") == [16384 << 20]
    rig.launch_plugin("--check").wait_for_log("ok   config")
    assert daemon.stop() == 0


@pytest.mark.parametrize(
    ("python", "packages"), [("3.9", OLDEST), ("3", ["grpcio", "protobuf", "PyYAML"])], ids=["oldest", "newest"]
)
def test_three_files_beside_three_packages(rig, tmp_path, python, packages):
    assert len(packages) == 3
    tools = make_environment(tmp_path, find_python(python), "--only-binary=grpcio,protobuf", *packages)
    print(run(tools / "python", "--version"), run(tools / "pip", "freeze"))
    for name in PROGRAM:
        shutil.copy(PROJECT / name, tmp_path)
    assert_serves_a_pod(rig, tools / "python", tmp_path / PROGRAM[0])


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install_gives_the_command(rig, tmp_path, source):
    requirement = f"git+file://{PROJECT}"
    if source == "wheel":
        run("git", "clone", PROJECT, tmp_path / "clone")
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, tmp_path / "clone")
        requirement = tmp_path / f"ascend_device_plugin-{__version__}-py3-none-any.whl"
    command = make_environment(tmp_path, sys.executable, requirement) / "ascend-device-plugin"
    assert run(command, "--version", cwd="/") == f"version: {__version__}\n"
    assert_serves_a_pod(rig, command)


@functools.cache
def make_bundle(architecture):
    run("make", f"bundle-{architecture}", cwd=PROJECT)
    return f"ascend-device-plugin-{__version__}-{architecture}"


def unpack_bundle(architecture, directory):
    name = make_bundle(architecture)
    run("tar", "-xzf", PROJECT / f"dist/{name}.tar.gz", cwd=directory)
    checked = run("sha256sum", "--check", "SHA256SUMS", cwd=directory / name)
    assert all(f"./{file}: OK" in checked for file in [*PROGRAM, *DEPLOYMENT])
    return directory / name


def test_amd64_bundle_installs_the_command_with_no_network(rig, tmp_path):
    bundle = unpack_bundle("amd64", tmp_path)
    run(sys.executable, "-m", "venv", bundle / "venv")
    install = ["venv/bin/pip", "install", "--no-index", "--find-links=wheels", "ascend-device-plugin"]
    run(*NO_NETWORK, *install, cwd=bundle, env=NO_INDEX)
    command = bundle / "venv/bin/ascend-device-plugin"
    assert run(*NO_NETWORK, command, "--version", cwd="/") == f"version: {__version__}\n"
    assert_serves_a_pod(rig, command)


def test_amd64_bundle_runs_the_demo_and_tests_from_its_own_wheels(tmp_path):
    """On the oldest Python, which needs the most packages."""
    bundle = unpack_bundle("amd64", tmp_path)
    run(*NO_NETWORK, "make", ".venv/dev", f"PYTHON={find_python('3.9')}", cwd=bundle, env=NO_INDEX)
    assert "ASCEND_VISIBLE_DEVICES" in run("make", "demo", cwd=bundle, env=NO_INDEX)
    pytest_there = [".venv/bin/python", "-m", "pytest", "-q"]
    as_make_test = {**NO_INDEX, "GRPC_ENABLE_FORK_SUPPORT": "0"}  # with it on, gRPC can abort a child of Python 3.9
    assert "tests collected" in run(*pytest_there, "--collect-only", cwd=bundle, env=as_make_test)
    assert "passed" in run(*pytest_there, "tests/packaging/test_manifests.py", cwd=bundle, env=as_make_test)


def test_bundle_has_every_file_and_target_that_its_docs_name(tmp_path):
    bundle = unpack_bundle("amd64", tmp_path)
    docs = "".join(page.read_text() for page in [*bundle.glob("README*.md"), *bundle.glob("docs/**/*.md")])
    tracked = set(run("git", "ls-files", cwd=PROJECT).split())
    named = tracked & {word.rstrip(".") for word in re.findall(r"[\w./-]+", docs, re.ASCII)}
    assert {"daemonset.yaml", "config.yaml"} <= named
    assert [name for name in named if not (bundle / name).exists()] == []

    targets = set(re.findall(r"(?:^|`)make ([a-z][a-z0-9-]+)", docs, re.MULTILINE))
    assert {"demo", "image"} <= targets
    recipes = run("make", "--dry-run", *targets, cwd=bundle)
    assert [name for name in tracked & set(recipes.split()) if not (bundle / name).exists()] == []


def test_arm64_bundle_has_every_wheel_for_every_python(tmp_path):
    bundle = unpack_bundle("arm64", tmp_path)
    for minor in range(9, 15):
        target = ["--platform=manylinux2014_aarch64", f"--python-version=3.{minor}", "--only-binary=:all:"]
        run(
            sys.executable, "-m", "pip", "download", *target, *OFFLINE, "-d", tmp_path / "got", cwd=bundle, env=NO_INDEX
        )
    machines = set()
    for wheel in map(zipfile.ZipFile, (bundle / "wheels").iterdir()):
        machines |= {wheel.read(name)[18] for name in wheel.namelist() if name.endswith(".so")}
    assert machines == {0xB7}  # ELF's number for AArch64


def test_generated_modules_are_those_of_the_proto_file(tmp_path):
    for name in ("Makefile", "deviceplugin.proto", PROGRAM[0]):
        shutil.copy(PROJECT / name, tmp_path)
    run("make", "proto", f"PYTHON={find_python('3.9')}", cwd=tmp_path)
    assert [Path(tmp_path, name).read_text() for name in PROGRAM[1:]] == [
        (PROJECT / name).read_text() for name in PROGRAM[1:]
    ]


def fetch_arm64_python(directory):
    """Debian's, unpacked into a directory. The machine's own package lists are left alone."""
    for name in ("state/lists/partial", "cache/archives/partial"):
        (directory / name).mkdir(parents=True)
    (directory / "status").touch()
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::State::status={directory}/status"]
    settings += [f"Dir::State={directory}/state", f"Dir::Cache={directory}/cache", "APT::Sandbox::User=root"]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in directory.glob("cache/archives/*.deb"):
        run("dpkg", "-x", package, directory / "root")
    return directory / "root"


@pytest.mark.skipif(not all(map(shutil.which, ARM64_TOOLS)), reason=f"needs Debian, {' and '.join(ARM64_TOOLS)}")
def test_arm64_bundle_serves_a_pod_under_emulation(make_rig, tmp_path, monkeypatch):
    bundle = unpack_bundle("arm64", tmp_path)
    root = fetch_arm64_python(tmp_path / "debian")
    emulator, compiler = ARM64_TOOLS
    python = [emulator, "-L", root, root / "usr/bin/python3"]
    machine, version = run(*python, "-c", "import platform as p; print(p.machine(), p.python_version())").split()
    assert machine == "aarch64"
    target = ["--platform=manylinux2014_aarch64", f"--python-version={version}", "--only-binary=:all:", "--target=."]
    run(sys.executable, "-m", "pip", "install", *target, *OFFLINE, cwd=bundle, env=NO_INDEX)
    monkeypatch.setenv("CC", compiler)
    assert_serves_a_pod(make_rig(), *python, bundle / PROGRAM[0], find_driver=False)
