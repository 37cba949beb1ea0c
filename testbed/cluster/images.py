"""Container images made from this machine's own files, since the cluster has no registry."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from ascend_device_plugin import __version__
from testbed.standins.driver import PROJECT
from testbed.standins.process import run

DOCKER_HOST = "unix:///run/docker.sock"  # private to the sandbox
PYTHON_IMAGE = "localhost/python:test"
PLUGIN_IMAGE = f"localhost/ascend-device-plugin:v{__version__}"


class Images:
    """Owns a private buildah store."""

    def __init__(self, directory: Path, runtime: str) -> None:
        self._directory = directory
        self._runtime = runtime
        self.loaded: set[str] = set()
        self.buildah = [
            "buildah",
            f"--root={directory}/store",
            f"--runroot={directory}/run",
            "--storage-driver=overlay",
        ]

    def _make_root(self, name: str) -> Path:
        root = self._directory / name
        for directory in ("bin", "tmp", "etc", "usr/bin"):
            (root / directory).mkdir(parents=True)
        shutil.copy(shutil.which("busybox") or "busybox", root / "bin")
        for applet in set(run("busybox", "--list").split()) - {"busybox"}:
            (root / "bin" / applet).symlink_to("busybox")
        (root / "usr/bin/env").symlink_to("/bin/busybox")
        return root

    def _commit(self, root: Path, image: str) -> None:
        container = run(*self.buildah, "from", "scratch").strip()
        run(*self.buildah, "copy", container, root, "/")
        run(*self.buildah, "config", "--env=PATH=/usr/local/bin:/usr/bin:/bin", "--cmd=sleep 2147483647", container)
        run(*self.buildah, "commit", "--rm", container, image)

    def build_busybox(self, image: str) -> None:
        self._commit(self._make_root("busybox"), image)

    def build_python(self) -> None:
        """A stand-in for the slim Python image: this interpreter under /usr/local, with pip and without apt."""
        root, interpreter = self._make_root("python"), os.path.realpath(sys.executable)
        library = root / "usr/local/lib" / "python{}.{}".format(*sys.version_info)
        unneeded = shutil.ignore_patterns("site-packages", "test", "config-*", "__pycache__", "EXTERNALLY-MANAGED")
        shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=unneeded)
        (root / "usr/local/bin").mkdir()
        shutil.copy(interpreter, root / "usr/local/bin/python3")
        linked = subprocess.run(["ldd", interpreter, *library.rglob("*.so")], capture_output=True, text=True).stdout
        for_wheels = r"lib(?:stdc\+\+|gcc_s|pthread|rt|dl)\.so\S* \(libc6,[^)]*64[^)]*\) => (\S+)"
        paths = re.findall(r"(/\S+) \(0x", linked) + re.findall(for_wheels, run("ldconfig", "-p"))
        for path in set(paths):
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path[1:])
        run("chroot", root, "/usr/local/bin/python3", "-m", "ensurepip")
        self._commit(root, PYTHON_IMAGE)

    def build_plugin(self, image: str) -> None:
        """Build the project's Dockerfile offline, from the wheels that `pip download` gave."""
        context = self._directory / "context"
        shutil.copytree(PROJECT / "build/wheels", context / "wheels")
        for file in (path for path in PROJECT.iterdir() if path.is_file()):
            shutil.copy(file, context)
        options = ["--isolation=chroot", "--pull-never", f"--build-arg=BASE_IMAGE={PYTHON_IMAGE}"]
        run(*self.buildah, "build", *options, "-t", image, context)

    def build_variant(self, image: str, files: Iterable[Path]) -> None:
        """The plugin's image with these files in place of the program's own."""
        container = run(*self.buildah, "from", "--pull-never", PLUGIN_IMAGE).strip()
        run(*self.buildah, "copy", container, *files, "/opt/ascend-device-plugin/")
        run(*self.buildah, "commit", "--rm", container, image)

    def load(self, image: str, name: str = "") -> None:
        """Give the image to the node's runtime, under its own name or another."""
        name = name or image
        archive = self._directory / "image.tar"
        run(*self.buildah, "push", image, f"docker-archive:{archive}:{name}")
        if self._runtime == "docker":
            run("docker", f"--host={DOCKER_HOST}", "load", "--input", archive)
        else:
            run("ctr", "-n", "k8s.io", "images", "import", archive)
        archive.unlink()
        self.loaded.add(name)
