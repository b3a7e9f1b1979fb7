"""The cross-build for arm64, under qemu-user. `./dev arm64` builds it and runs these."""

import re
import subprocess

import pytest

from tests.harness.lab import ROOT

BUILD = ROOT / "build/arm64"
QEMU = ["qemu-aarch64", "-L", ROOT / "build/arm64-sysroot"]


def run(*command):
    result = subprocess.run([*QEMU, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                            text=True, errors="replace", timeout=1800)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


@pytest.mark.parametrize("program", ["tests/unit/unit-tests", "tests/sim-tests"])
def test_every_case_passes(program):
    output = run(BUILD / program, "--gtest_brief=1")
    print(output)
    assert re.search(r"\[  PASSED  \] [1-9]", output) and "SKIPPED" not in output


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
