"""The unit and simulator tests and the fuzzers' corpus, all under ASan and UBSan."""

import subprocess

import pytest

from tests import gtest
from tests.fuzz import run as fuzz
from tests.lab import ROOT

SANITIZED = ROOT / "build/sanitized"


def output_of(command):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
                            errors="replace", env=fuzz.ENVIRONMENT, timeout=600)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize("name, case", [(name, case) for name in ("unit-tests", "sim-tests")
                                        for case in gtest.cases(name, SANITIZED)])
def test_case(name, case):
    gtest.check(output_of(gtest.command(name, case, SANITIZED)))


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_corpus(target):
    inputs = sorted((fuzz.CORPUS / target).iterdir())
    assert inputs
    output = output_of(fuzz.command(SANITIZED, target) + inputs)
    assert output.count("\nExecuted ") == len(inputs), output
