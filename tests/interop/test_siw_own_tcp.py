"""The daemon's own TCP, on the dpdk link, against Linux's siw in a QEMU guest, also with loss."""

import pytest

from tests.harness.guests import SiwGuest, needs_siw
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import FAMILIES, lose_packets, result_rows, run_tool
from tests.harness.stock_tools import many_connections, rping

pytestmark = needs_siw


@pytest.fixture(scope="module")
def network(shared_lab):
    switch = shared_lab.switch()
    ours = OnIwarp(shared_lab.host_on(switch, 1, link="dpdk"))
    ours.start_daemon("--workers", "2")
    yield switch, ours, SiwGuest(shared_lab, switch)
    ours.stop_daemon()


@pytest.fixture(params=[0, 2], ids=["0%-loss", "2%-loss"])
def loss(request):
    return request.param


@pytest.fixture(params=["verbsd-serves", "siw-serves"])
def roles(network, loss, request):
    """The server, then the client."""
    switch, ours, guest = network
    lost = lose_packets(switch, loss, "meta l4proto tcp")
    before = ours.counters()
    yield (ours, guest) if request.param == "verbsd-serves" else (guest, ours)
    assert ours.counters()["tcp_in_segs"] > before["tcp_in_segs"]
    assert (lost() > 0) == (loss > 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_rping(roles, family):
    rping(*roles, getattr(roles[0], family), count=20)


def test_connections_in_a_row_all_carry_their_data(roles):
    many_connections(*roles, 50, most_messages=3)


@pytest.mark.parametrize("command", [
    "write_bw -s 1048576 -n 10", "read_bw -s 1048576 -n 10", "send_bw -s 65536 -n 50",
    "send_lat -n 500 -I 0"])
def test_perftest(roles, command):
    assert len(result_rows(run_tool(*roles, f"ib_{command} -R -F"))) == 1
