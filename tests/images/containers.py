"""Builds and runs images with no container engine or registry."""

import json
import os
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import psutil

from support import servers

ROOT = Path(__file__).parents[2]
BASE = "localhost/base"
GAUDI_BASE = "localhost/gaudi"
_DEBIAN = "localhost/debian"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_HUB_VARIABLES = "HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT"


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout.strip()


def megabytes(folder):
    return int(output_of("du", "--summarize", "--apparent-size", "-BMB", folder).split("MB")[0])


class Builder:
    """Makes stand-ins for the images' bases from Debian and conda-forge, and builds on them."""

    def __init__(self, folder):
        self.folder, debian = folder, folder / "debian"
        packages = "--variant=minbase", "--include=ca-certificates"
        output_of("debootstrap", *packages, "bookworm", debian)
        shutil.rmtree(debian / "var/cache/apt/archives")
        # Downloads inside trust what this machine trusts, which matters behind a proxy.
        shutil.copy(ssl.get_default_verify_paths().cafile, f"{debian}{CA_BUNDLE}")
        (debian / "etc/pip.conf").write_text(f"[global]\ncert = {CA_BUNDLE}\n")
        self._add("scratch", debian, "/", _DEBIAN)

    def buildah(self, *arguments):
        storage = f"--root={self.folder}/storage", f"--runroot={self.folder}/run"
        return output_of("buildah", *storage, "--storage-driver=overlay", *arguments)

    def _add(self, base, files, place, tag):
        container = self.buildah("from", "--pull-never", base)
        self.buildah("add", container, files, place)
        self.buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
        self.buildah("commit", "--rm", container, tag)
        shutil.rmtree(files)

    def make_base(self, tag, *packages):
        """Debian with conda-forge's `packages` in /usr/local, where Python's own images have it."""
        files = self.folder / "conda"
        create = "micromamba", "create", "--yes", "--no-pyc", "--channel=conda-forge"
        output_of(*create, f"--prefix={files}", "--relocate-prefix=/usr/local", *packages)
        for linker in list(files.rglob("ld")):  # it comes with conda-forge's Python only
            linker.unlink()
        self._add(_DEBIAN, files, "/usr/local", tag)

    def make_gaudi_base(self, torch_version, *packages):
        """In Intel's image's place: a CPU build of torch under its version, and `packages`."""
        self.make_base(GAUDI_BASE, "python=3.12", "pip", "pytorch=2.13.0=cpu_generic*")
        self.buildah(
            *("build", "--isolation=chroot", "--pull-never", f"--tag={GAUDI_BASE}"),
            *(f"--build-arg=BASE={GAUDI_BASE}", f"--build-arg=TORCH_VERSION={torch_version}"),
            f"--build-arg=PACKAGES={' '.join(packages)}",
            Path(__file__).with_name("gaudi_base"),
        )

    def build(self, name, *options, base=BASE):
        tag = f"octavo:{name}"
        self.buildah(
            *("build", "--isolation=chroot", "--pull-never", "--format=docker"),
            *(f"--file={ROOT}/Dockerfile.{name}", f"--tag={tag}", f"--build-arg=BASE={base}"),
            *options,
            ROOT,
        )
        config = json.loads(self.buildah("inspect", "--type=image", tag))["Docker"]["config"]
        files = self.buildah("mount", self.buildah("from", "--pull-never", tag))
        return Image(name, config, Path(files))

    def close(self):
        self.buildah("rm", "--all")  # which unmounts them


class Image:
    def __init__(self, name, config, files):
        self.name, self.config, self.files = name, config, files
        self.lent_packages = []  # folders of this machine, which containers can import

    def new_volume(self, path):
        """As an engine makes one: with the owner and mode of the image's folder."""
        (mount_point,) = self.config["Volumes"]
        output_of("cp", "--archive", f"{self.files}{mount_point}", path)
        return path

    def command(self, volume, *arguments, user=None, **variables):
        """As `docker run --read-only --tmpfs /tmp --cap-drop ALL --network host` would run it.

        `buildah run` can neither make the root read-only nor start the program as process 1.
        """
        uid, gid = (user or self.config["User"]).split(":")
        environment = dict(entry.split("=", 1) for entry in self.config["Env"])
        environment |= {name: os.environ[name] for name in _HUB_VARIABLES if name in os.environ}
        environment |= {"SSL_CERT_FILE": CA_BUNDLE} | variables
        mounts = ["--bind", volume, *self.config["Volumes"]]
        for package in self.lent_packages:
            environment["PYTHONPATH"] = "/tmp/lent"
            mounts += "--dir", "/tmp/lent", "--ro-bind", package, f"/tmp/lent/{package.name}"
        return [
            *("bwrap", "--unshare-pid", "--as-pid-1", "--ro-bind", self.files, "/"),
            *("--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"),
            *("--ro-bind", "/etc/resolv.conf", "/etc/resolv.conf"),
            *("--perms", "1777", "--tmpfs", "/tmp", "--perms", "1777", "--tmpfs", "/dev/shm"),
            *(*mounts, "--chdir", self.config["WorkingDir"]),
            *("setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"),
            *("--inh-caps=-all", "--bounding-set=-all"),
            *("env", "-i", *(f"{name}={value}" for name, value in environment.items())),
            *arguments,
        ]


class Container(servers.Server):
    """An image's default command. It shares this machine's network, so it listens on loopback."""

    def __init__(self, image, volume, log_file, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options |= {"OCTAVO_HOST": "127.0.0.1", "OCTAVO_PORT": port}
        config, self._log_file = image.config, log_file
        self._health_check = image.command(volume, *config["Healthcheck"]["Test"][1:], **options)
        command = image.command(volume, *config["Entrypoint"], *config["Cmd"], **options)
        with log_file.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    @property
    def first_process(self):
        return servers.wait_for(psutil.Process(self.process.pid).children)[0]

    def health_check_status(self):
        return subprocess.run(self._health_check, capture_output=True).returncode

    def close(self):
        self.http.close()
        if self.process.poll() is None:
            self.first_process.kill()  # the rest of the container follows
        self.process.wait()
