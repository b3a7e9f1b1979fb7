import os
import signal

import pytest

from tests.harness.daemon_tools import has_daemon
from tests.harness.lab import MEMORY_SETUPS, NOBODY, Host, Lab, serve, serve_with_setup, wait_for


@pytest.fixture(scope="module", params=MEMORY_SETUPS)
def hosts(installed, request):
    """A client and a server joined by veth, each with a daemon that must end cleanly."""
    with Lab(installed) as lab:
        yield from serve_with_setup(lab.cabled_hosts(), request.param)


@pytest.fixture
def own_hosts(lab):
    """A client and a server for one test alone, which may change or break them."""
    return serve(lab.cabled_hosts())


@pytest.fixture
def user(lab):
    """A host on which everything runs with no privilege, and no daemon has been started."""
    host = Host(lab)
    host.ip("link add spare0 type veth peer name spare1")
    host.configure("spare0", 1)
    host.runtime_dir.mkdir(0o700)
    os.chown(host.runtime_dir, 65534, 65534)
    host.prefix = NOBODY
    yield host
    if (host.runtime_dir / "control.sock").exists():
        os.kill(host.report("status")["pid"], signal.SIGTERM)
        wait_for(lambda: not has_daemon(host), "the private daemon to stop")
