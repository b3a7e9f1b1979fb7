import pytest

from tests.lab import Lab, serve

# Each way to application memory. The second also has two workers, so packets cross between them.
SETUPS = {"descriptor": (False, []), "shared-pages": (True, ["--workers", "2"])}


def serving(hosts, setup):
    share_pages, options = SETUPS[setup]
    for host in hosts:
        host.share_pages = share_pages
    yield serve(hosts, *options)
    for host in hosts:
        host.stop_daemon()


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
