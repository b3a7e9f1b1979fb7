"""The unit and simulator tests, which need neither a daemon nor privilege."""

import subprocess

import pytest

from tests import gtest


@pytest.mark.parametrize("name, case", [(name, case) for name in ("unit-tests", "sim-tests")
                                        for case in gtest.cases(name)])
def test_case(name, case):
    result = subprocess.run(gtest.command(name, case), stdout=subprocess.PIPE,
                            stderr=subprocess.STDOUT, text=True, timeout=600)
    gtest.check(result.stdout)
    assert result.returncode == 0, result.stdout
