import os
import subprocess

import pytest

from tests.harness.lab import ROOT, Lab, Process, serve

# pytest shows the operands of a failed assert only in test files and in modules registered here.
pytest.register_assert_rewrite("tests.harness.rdma_core_suite", "tests.harness.stock_tools")

FULL_RUN = [ROOT / "tests/e2e", ROOT / "tests/test_programs.py"]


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


@pytest.fixture(scope="module")
def pair(shared_lab):
    """A client and a server joined by veth, whose daemons have the default settings."""
    return serve(shared_lab.cabled_hosts())


def pytest_configure(config):
    config.addinivalue_line("markers", "after_a_full_run: runs last, and only if all others run")


def is_full_run(config):
    given = [(config.invocation_params.dir / word).resolve() for word in config.args]
    filters = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob")
    return (all(any(map(part.is_relative_to, given)) for part in FULL_RUN)
            and not any(map(config.getoption, filters)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    last = [item for item in items if item.get_closest_marker("after_a_full_run")]
    items[:] = [item for item in items if item not in last]
    if is_full_run(config):
        items += last
    else:
        config.hook.pytest_deselected(items=last)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    """Adds the end of each daemon's log to a failure, since a rare one may not come again."""
    report = (yield).get_result()
    if report.failed:
        report.sections += [(f"log of verbsd {daemon.pid}", daemon.output[-1000:])
                            for daemon in Process.daemons]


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
