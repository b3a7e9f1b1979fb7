"""`verbsctl run` warns of a program that LD_PRELOAD cannot reach, and of no other."""

import os
import re
import struct
import subprocess
from pathlib import Path

import pytest

from tests.harness.daemon_tools import loopback_host
from tests.harness.lab import NOBODY, ROOT

STRANGER_ID = 65533
NO_NEW_PRIVS = [*NOBODY, "--no-new-privs"]
STATIC = "is statically linked"
CAPABLE = "has file capabilities"


@pytest.fixture(scope="module")
def host(shared_lab):
    """A host with a daemon. Its working directory has has_shim.c, linked in several ways."""
    for name, flags in {"dynamic": [], "static": ["-static"], "static-pie": ["-static-pie"],
                        "musl": ["-Wl,--dynamic-linker=/no/such/ld-musl-any.so.1"]}.items():
        subprocess.run(["gcc", *flags, "-o", shared_lab.dir / name,
                        ROOT / "tests/programs/has_shim.c"], check=True, umask=0o022)
    return loopback_host(shared_lab)


def contents(host, name):
    return (host.lab.dir / name).read_bytes()


def make(host, data, mode=0o755, owner=(0, 0), name="program"):
    path = host.lab.dir / name
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    os.chown(path, *owner)
    path.chmod(mode)
    return path


def run(host, *words, user=NOBODY, status=7, **options):
    return host.run(*user, host.lab.verbsctl, "run", *words, status=status, **options)


def check(output, cause):
    """The warning must agree with what the program found."""
    warning = rf"verbsctl: the shim cannot reach \S+, since .*{cause}: .+\nno "
    assert re.fullmatch(f"{warning if cause else ''}shim\n", output), output


@pytest.mark.parametrize("words, cause", [
    ("./dynamic", None), ("./static", STATIC), ("./static-pie", STATIC),
    ("--check ./static", STATIC), ("--fault drop=1%,seed=1 ./static", STATIC)])
def test_a_static_program(host, words, cause):
    check(run(host, *words.split()), cause)


def test_the_dynamic_loader_is_not_taken_for_a_static_program(host):
    headers = host.run("readelf", "-l", "dynamic")
    check(run(host, re.search(r"interpreter: (.+)]", headers)[1], "./dynamic"), None)


def test_the_search_of_path_passes_over_what_cannot_be_executed(host):
    (host.lab.dir / "directory/static").mkdir(parents=True)
    (host.lab.dir / "data").mkdir()
    make(host, contents(host, "dynamic"), 0o644, name="data/static")
    check(run(host, "static", user=[*NOBODY, "env", "PATH=/no/such:directory:data:"]), STATIC)


@pytest.mark.parametrize("line, cause", [
    ("#!./dynamic", None), ("#! \t./static -x y", f"its interpreter ./static {STATIC}"),
    ("#!./inner", STATIC), ("#!/usr/bin/env static", STATIC), ("#!/usr/bin/env dynamic", None),
    ("exec ./dynamic", None), ("#!\nexec ./dynamic", None)])
def test_a_script_is_judged_by_its_interpreter_and_not_its_own_mode(host, line, cause):
    make(host, b"#!./static", name="inner")
    script = make(host, f"{line}\n".encode(), 0o4755, (STRANGER_ID, 0))
    check(run(host, script, env={"PATH": f"{os.environ['PATH']}:{host.lab.dir}"}), cause)


def on_nosuid_mount(*user):
    script = 'mount --bind -o nosuid program program && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "-", *user]


@pytest.mark.parametrize("mode, owner, user, cause", [
    (0o4755, (STRANGER_ID, 0), NOBODY, "is setuid"),
    (0o4711, (STRANGER_ID, 0), NOBODY, "is setuid"),
    (0o4755, (STRANGER_ID, 0), [], "is setuid"),
    (0o2755, (0, STRANGER_ID), NOBODY, "is setgid"),
    (0o6700, (0, 0), [], None),
    (0o6755, (65534, 65534), NOBODY, None),
    (0o2745, (0, STRANGER_ID), NOBODY, None),
    (0o0711, (0, 0), NOBODY, None),
    (0o4755, (STRANGER_ID, 0), NO_NEW_PRIVS, None),
    (0o4755, (STRANGER_ID, 0), on_nosuid_mount(*NOBODY), None),
    (0o4755, (STRANGER_ID, 0), ["unshare", "--map-root-user"], None)])
def test_setuid_and_setgid_count_only_where_they_change_an_id(host, mode, owner, user, cause):
    check(run(host, make(host, contents(host, "dynamic"), mode, owner), user=user), cause)


@pytest.mark.parametrize("sets, user, cause", [
    ("ep", NOBODY, CAPABLE), ("p", NOBODY, CAPABLE), ("i", NOBODY, None), ("ep", [], None),
    ("i", [*NOBODY, "--inh-caps=+net_bind_service"], CAPABLE),
    ("p", [*NOBODY, "--bounding-set=-net_bind_service"], None),
    # setpriv keeps its own capabilities until it executes a program.
    ("p", [*NOBODY, "setpriv", "--no-new-privs"], None),
    ("ep", [*NOBODY, "setpriv", "--no-new-privs"], CAPABLE),
    ("ep", on_nosuid_mount(*NOBODY), None)])
def test_file_capabilities_count_only_where_they_take_effect(host, sets, user, cause):
    revision_2, net_bind_service = 0x02000000, 1 << 10
    program = make(host, contents(host, "dynamic"))
    os.setxattr(program, "security.capability", struct.pack(
        "<5I", revision_2 | ("e" in sets), *(net_bind_service * (s in sets) for s in "pi"), 0, 0))
    check(run(host, program, user=user), cause)


def test_another_architecture_or_c_library(host):
    def empty_program(elf_class, header_format, segment_size):
        """Its machine is the WE 32100, for which no emulator would be registered."""
        size = struct.calcsize(header_format)
        return struct.pack(header_format, b"\x7fELF" + bytes([elf_class, 1, 1]), 2, 1, 1, 0, size,
                           0, 0, size, segment_size, 1, 0, 0, 0) + bytes(segment_size)

    for data, cause in [(empty_program(1, "<16s2H5I6H", 32), "is a 32-bit program"),
                        (empty_program(2, "<16s2HI3QI6H", 56), "is built for another architecture"),
                        (contents(host, "musl"), "uses musl")]:
        assert f"since it {cause}: " in run(host, make(host, data), status=None)


def test_a_file_that_is_no_whole_program_gets_no_warning(host):
    for size in (0, 4, 40, 100, 2000):
        program = make(host, contents(host, "static")[:size])
        assert "cannot reach" not in run(host, program, status=None)
    os.mkfifo(host.lab.dir / "fifo", 0o755)
    for path in ("./fifo", "/", make(host, b"#!./program\n")):
        assert "cannot reach" not in run(host, path, status=126)


def test_a_file_name_cannot_command_the_terminal(host):
    name = "a\x1b[2J\n\x9b"
    check(run(host, make(host, contents(host, "static"), name=name)), STATIC)
    assert run(host, Path("/no/such", name), status=127).removesuffix("\n").isprintable()


def test_lab_exec_warns_with_and_without_a_shell(host):
    script = "verbsctl lab exec 1 -- ./static; echo; verbsctl lab exec 1 './static -x'"
    output = host.run(*NOBODY, host.lab.verbsctl, "lab", "--hosts", "1", "sh", "-c", script,
                      status=7)
    direct, through_shell = output.split("\n\n")
    check(f"{direct}\n", STATIC)
    check(through_shell, STATIC)
