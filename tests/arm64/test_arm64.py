"""The cross-build for arm64, under qemu-user. `./dev arm64` builds it and runs these."""

import re
import subprocess

import pytest

from tests.harness import gtest
from tests.harness.lab import ROOT

BUILD = ROOT / "build/arm64"
QEMU = ["qemu-aarch64", "-L", ROOT / "build/arm64-sysroot"]


def run(*command):
    result = subprocess.run([*QEMU, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                            text=True, errors="replace", timeout=1800)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


@pytest.mark.parametrize("name, case", [(name, case) for name in ("unit-tests", "sim-tests")
                                        for case in gtest.cases(name, BUILD, QEMU)])
def test_case(name, case):
    output = run(*gtest.command(name, case, BUILD))
    if "[  SKIPPED ]" in output:
        pytest.skip(re.search(r"Skipped\n(.*)", output)[1])
    gtest.check(output)


@pytest.mark.parametrize("program", ["verbsd", "verbsctl"])
def test_a_program_starts(program):
    assert run(BUILD / "daemon" / program, "--version").startswith(program)


@pytest.mark.parametrize("program, cases, instruction", [
    ("tests/unit/unit-tests", "Captures.*:Icrc.*", r"crc32x|pmull"),
    ("tests/sim-tests", "SiwCaptures.*", r"crc32cx")], ids=["icrc", "mpa"])
def test_a_crc_uses_the_cpus_instructions(tmp_path, program, cases, instruction):
    """QEMU logs each instruction that it translates. Abseil's hash uses none of these."""
    run("-d", "in_asm", "-D", tmp_path / "log", BUILD / program, f"--gtest_filter={cases}")
    assert re.search(rf"\s({instruction})\s", (tmp_path / "log").read_text())
