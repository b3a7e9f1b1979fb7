"""Clean Debian roots, commands in them, and the source of the last release."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness.lab import BUILD, ROOT

RELEASE = "7062b29"
APT = "DEBIAN_FRONTEND=noninteractive apt-get -qq --no-install-recommends"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def clean_root(suite, root):
    """Makes a root of that Debian release, in which installing a package starts no service."""
    cached = Path.home() / f".cache/verbsd/debian-{suite}"
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
            run("debootstrap", "--variant=minbase", suite, f"{scratch}/root")
            Path(scratch, "root").rename(cached)
    run("cp", "-a", cached, root)
    (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
    (root / "usr/sbin/policy-rc.d").chmod(0o755)
    return root


def in_root(root, script, network=False):
    """Runs a script in a chroot and a new PID namespace, so whatever it starts ends with it. Unless
    it gets the host's network, it has /sys and a loopback interface of its own."""
    alone = [] if network else [
        "--net", "sh", "-ec", 'ip link set lo up; mount -t sysfs -o ro sysfs "$0/sys"; exec "$@"',
        root]
    return run("unshare", "--pid", "--kill-child", f"--mount-proc={root}/proc", *alone,
               "chroot", root, "sh", "-ec", script, timeout=1200, stdin=subprocess.DEVNULL,
               env=os.environ | {"PATH": "/opt/verbsd/bin:/usr/sbin:/usr/bin:/sbin:/bin",
                                 "LC_ALL": "C"})


def install(root, *packages):
    in_root(root, f"{APT} update; {APT} install {' '.join(packages)}", network=True)


def release_source():
    source = BUILD / f"release-{RELEASE}"
    if not source.exists():
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
        if archive.returncode != 0:
            pytest.skip(f"this copy of the source lacks the release: {archive.stderr.decode()}")
        source.mkdir()
        subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    return source
