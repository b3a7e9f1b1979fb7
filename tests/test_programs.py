"""The unit and simulator tests and the fuzzers' corpus, all under ASan and UBSan."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import counter_coverage, fuzzer, gtest
from tests.harness.lab import ROOT

SANITIZED = ROOT / "build/sanitized"
ENVIRONMENT = fuzzer.ENVIRONMENT | {"VERBSD_SIM_COUNTERS": "1"}


def run(command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
                          errors="replace", env=ENVIRONMENT, timeout=600)


@pytest.fixture(scope="module")
def results(request):
    """Sanitizers slow the cases down, so all selected cases run in a pool with a thread per CPU."""
    selected = [(item.callspec.params["name"], item.callspec.params["case"])
                for item in request.session.items if item.function is test_case]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    yield {key: pool.submit(run, gtest.command(*key, SANITIZED)) for key in selected}
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("name, case", [(name, case) for name in ("unit-tests", "sim-tests")
                                        for case in gtest.cases(name, SANITIZED)])
def test_case(results, name, case):
    result = results[name, case].result()
    gtest.check(result.stdout)
    assert result.returncode == 0, result.stdout
    counter_coverage.COUNTERS.update(re.findall(r"^moved (\w+)$", result.stdout, re.M))


@pytest.mark.parametrize("target", fuzzer.TARGETS)
def test_corpus(target):
    inputs = sorted((fuzzer.CORPUS / target).iterdir())
    assert inputs
    result = run(fuzzer.command(SANITIZED, target) + inputs)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("\nExecuted ") == len(inputs), result.stdout
