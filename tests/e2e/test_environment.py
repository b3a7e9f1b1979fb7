"""The daemon, verbsctl and the shim in the environments that programs and CI systems bring."""

import os
import re
import shutil
import subprocess

import pytest

from tests.harness.lab import ROOT, Host


def directory_of_length(parent, length):
    path = str(parent)
    while length - len(path) > 200:
        path += "/" + "d" * 100
    return parent / (path + "/").ljust(length, "d")


# With 94 characters, the socket's path is the longest that fits in an address.
@pytest.mark.parametrize("length", [94, 95, 3900])
@pytest.mark.parametrize("is_private", [False, True])
def test_a_long_runtime_directory(lab, length, is_private):
    host = Host(lab)
    host.netdev, host.runtime_dir = "lo", directory_of_length(lab.run_dir, length)
    if not is_private:
        host.start_daemon()
    assert "PORT_ACTIVE" in host.start_rdma("ibv_devinfo", "-d", "roce_lo").finish()
    assert "PORT_ACTIVE" in host.run("env", f"LD_PRELOAD={lab.shim}", "ibv_devinfo")
    assert host.device()["state"] == "up" and (host.runtime_dir / "control.sock").is_socket()


def test_a_runtime_directory_that_is_no_valid_path(lab):
    host = Host(lab)
    host.runtime_dir = directory_of_length(lab.run_dir, 5000)
    assert "File name too long" in host.start_rdma("true").finish(1)


def library_of(program, name):
    """Returns the library's name and its path."""
    listing = subprocess.check_output(["ldd", program], text=True)
    return re.search(rf"({name}\S*) => (\S+)", listing).groups()


def test_the_programs_dpdk_is_not_the_private_daemons(lab):
    libraries = lab.scratch()
    (libraries / library_of(lab.verbsd, "librte_eal")[0]).symlink_to(
        library_of(lab.verbsd, "libm.so")[1])
    output = Host(lab).start_rdma("sh", "-c", "echo $LD_LIBRARY_PATH; ibv_devices",
                                  env={"LD_LIBRARY_PATH": str(libraries)}).finish()
    assert str(libraries) in output and "roce_lo" in output


def test_a_private_daemon_that_needs_the_library_path_keeps_it(lab):
    copy = shutil.copytree(lab.installed, lab.dir / "copy", symlinks=True)
    verbsd, verbsctl = (copy / path.relative_to(lab.installed)
                        for path in (lab.verbsd, lab.verbsctl))
    name, path = library_of(verbsd, "libnl-route")
    verbsd.write_bytes(verbsd.read_bytes().replace(name.encode(), name.upper().encode()))
    (copy / name.upper()).symlink_to(path)
    host = Host(lab)
    assert name.upper() in host.run(verbsd, "--version", status=127)
    assert "roce_lo" in host.run(verbsctl, "run", "ibv_devices", env={"LD_LIBRARY_PATH": str(copy)})


def test_on_another_system_dev_names_what_to_install(lab):
    (lab.dir / "os-release").write_text("ID=fedora\n")
    output = Host(lab).run("bwrap", "--dev-bind", "/", "/", "--tmpfs", "/var/lib/dpkg", "--bind",
                           lab.dir / "os-release", os.path.realpath("/etc/os-release"),
                           shutil.copy(ROOT / "dev", lab.dir), "build", status=1)
    assert re.search("Debian names: .* libdpdk-dev ", output) and "Installing" not in output
