import os
import subprocess

import pytest

from tests.lab import Lab


@pytest.fixture(scope="session")
def installed():
    if subprocess.run(["unshare", "--net", "true"], stderr=subprocess.DEVNULL).returncode != 0:
        pytest.skip("making network namespaces needs root with CAP_SYS_ADMIN")
    with Lab() as lab:
        yield lab.installed


@pytest.fixture
def lab(installed):
    with Lab(installed) as lab:
        yield lab


@pytest.fixture(scope="module")
def shared_lab(installed):
    with Lab(installed) as lab:
        yield lab


def count(config, *outcomes):
    stats = config.pluginmanager.get_plugin("terminalreporter").stats
    return sum(len(stats.get(outcome, [])) for outcome in outcomes)


def pytest_sessionfinish(session):
    if os.environ.get("CI") and count(session.config, "skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_unconfigure(config):
    skipped = count(config, "skipped")
    print(f"{count(config, 'passed')} passed, {count(config, 'failed', 'error')} failed"
          + (f", {skipped} skipped" if skipped else ""))
