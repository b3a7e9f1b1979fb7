import os
import signal

import pytest

from tests.harness.daemon_tools import has_daemon
from tests.harness.lab import NOBODY, SETUPS, Host, Lab, serve, serving, wait_for


@pytest.fixture(scope="module", params=SETUPS)
def hosts(installed, request):
    """A client and a server joined by veth, each with a daemon that must end cleanly."""
    with Lab(installed) as lab:
        yield from serving(lab.cabled_hosts(), request.param)


@pytest.fixture(scope="module", params=SETUPS)
def switched(installed, request):
    """The same with a bridge between them: the switch, the client and the server."""
    with Lab(installed) as lab:
        switch = lab.switch()
        plugged = [lab.host_on(switch, number) for number in (1, 2)]
        for host in plugged:
            # Bursts are cut apart before the bridge, so that it can lose packets one by one.
            host.run("ethtool", "-K", host.netdev, "tx-udp-segmentation", "off")
        for hosts in serving(plugged, request.param):
            yield switch, *hosts


@pytest.fixture
def own_hosts(lab):
    """For a test that changes or breaks them."""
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
