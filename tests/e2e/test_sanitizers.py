"""A sanitizer finds a program's own faults under the shim, and nothing else."""

import functools
import re
import shutil
import subprocess

import pytest

from tests.harness import gtest
from tests.harness.lab import ROOT, Host

CLANG = "clang-16" if shutil.which("clang-16") else "clang-19"
# (compiler, sanitizers, the faults that they find)
BUILDS = [("gcc", "address,undefined", ["overflow", "leak", "shift"]),
          ("gcc", "thread", ["race"]),
          ("gcc", "leak", ["leak"]),
          (CLANG, "address,undefined", ["overflow", "leak", "shift"]),
          (CLANG, "thread", ["race"])]
REPORTS = {"overflow": "heap-buffer-overflow", "leak": "detected memory leaks",
           "race": "global 'unguarded'", "shift": "shift exponent 40"}
CLEAN = "the data arrived\n"


@pytest.fixture(scope="module")
def host(shared_lab):
    host = Host(shared_lab)
    host.netdev = "lo"
    host.start_daemon()
    return host


@functools.cache
def build(lab, compiler, *flags):
    program = lab.dir / "".join([compiler, *flags]).replace("=", "-")
    subprocess.run([compiler, "-g", "-Wall", "-Werror", *flags, ROOT / "tests/programs/sanitized.c",
                    "-libverbs", "-o", program], check=True)
    return program


def by_verbsctl(host, *command, env=None):
    return host.start_rdma(*command, env=env)


def by_preload(host, *command, env=None):
    return host.start("env", f"LD_PRELOAD={host.lab.shim}", *command, env=env)


def report_of(program, status=None):
    """Returns the output, and hides it from the harness, which fails a test for any report."""
    output = program.finish(status)
    program.log.write_text("")
    return output


@pytest.mark.parametrize("compiler, sanitizers, faults", BUILDS,
                         ids=["-".join(each[:2]) for each in BUILDS])
def test_a_sanitizer_reports_only_the_programs_faults(host, compiler, sanitizers, faults):
    program = build(host.lab, compiler, f"-fsanitize={sanitizers}")
    for start in (by_verbsctl, by_preload):
        assert start(host, program).finish() == CLEAN
    assert by_preload(host, program, env={"VERBSD_SHARE_PAGES": "1"}).finish() == CLEAN
    for fault in faults:
        output = report_of(by_preload(host, program, fault))
        assert output.startswith(CLEAN) and REPORTS[fault] in output


@pytest.mark.parametrize("start", [by_verbsctl, by_preload])
def test_the_users_asan_options_stay_in_force(host, start):
    program = build(host.lab, "gcc", "-fsanitize=address,undefined")
    assert start(host, program, "leak", env={"ASAN_OPTIONS": "detect_leaks=0"}).finish() == CLEAN
    strict = start(host, program, env={"ASAN_OPTIONS": "verify_asan_link_order=1"})
    assert "does not come first" in strict.finish(1)


def test_a_program_keeps_its_own_asan_defaults(host):
    program = build(host.lab, "gcc", "-fsanitize=address", "-DOWN_DEFAULTS")
    assert REPORTS["overflow"] in report_of(by_verbsctl(host, program, "overflow"), 42)


def test_valgrind_reports_only_the_programs_faults(host):
    command = ("valgrind", "--quiet", "--error-exitcode=42", "--leak-check=full",
               "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite",
               build(host.lab, "gcc"))
    assert by_verbsctl(host, *command).finish() == CLEAN
    assert "Invalid write of size 1" in by_preload(host, *command, "overflow").finish(42)


@pytest.mark.parametrize("options", [[], ["--check", "--share-pages"]], ids=["plain", "all"])
def test_the_shim_causes_no_warning_under_valgrind(host, options):
    """The case has a second thread, and looks at data that came into memory from malloc."""
    log = host.lab.dir / "valgrind.log"
    gtest.check(host.run(host.lab.verbsctl, "run", *options, "--", "valgrind",
                         f"--log-file={log}",
                         *gtest.command("api-tests", "CheckerSpares.ReceivedData*")))
    usual = "Memcheck|Copyright|Using|Command|Parent|HEAP SUMMARY|LEAK SUMMARY|For lists|ERROR SUM"
    lines = re.findall(r"^(?:==|--)\d+(?:==|--) (\S.*)", log.read_text(), re.M)
    assert [line for line in lines if not re.match(f"{usual}|Rerun with", line)] == []
