"""The iWARP port mapper against rdma-core's iwpmd, which runs beside siw in a QEMU guest."""

import contextlib
import shutil
import sys

import pytest

from tests.harness import port_mapper as mapper
from tests.harness.capture import capturing, values_of
from tests.harness.guests import SiwGuest, needs_siw
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import FAMILIES, ROOT, run_pair, wait_for
from tests.harness.stock_tools import rping

pytestmark = needs_siw


@pytest.fixture(scope="module")
def network(shared_lab):
    switch, share = shared_lab.switch(), shared_lab.scratch()
    guest = SiwGuest(shared_lab, switch, share=share)
    guest.map_port = shutil.copy(ROOT / "tests/programs/map_port.py", share)
    guest.start("sh", "-c", "echo $$ >/run/iwpmd.pid; exec iwpmd --systemd")
    wait_for(lambda: guest.shell("ss -Hlun").count(f":{mapper.PORT} ") == 2, "iwpmd", 120)
    return switch, OnIwarp(shared_lab.host_on(switch, 1)), guest


@pytest.fixture
def ours(network):
    """Each test has a new daemon, which remembers nothing of the guest."""
    network[1].start_daemon()
    yield network[1]
    network[1].stop_daemon()


@contextlib.contextmanager
def expecting_a_whole_exchange(lab, switch):
    path = lab.dir / "mapper.pcap"
    with capturing(switch, path, selection=f"udp port {mapper.PORT}"):
        yield
    kinds = {int(payload[:2], 16) >> 4 for payload in values_of(path, "udp", "udp.payload")}
    assert kinds == {mapper.REQUEST, mapper.ACCEPT, mapper.ACK}


@pytest.mark.parametrize("family", FAMILIES)
def test_iwpmd_takes_our_answer(lab, network, ours, family):
    switch, _, guest = network
    with expecting_a_whole_exchange(lab, switch):
        rping(ours, guest, getattr(ours, family), size=1000)
    assert ours.counters()["port_mapper_requests"] > 0
    assert "iwpm_wait_complete_req" not in guest.shell("dmesg"), "the kernel gave up waiting"


@pytest.mark.parametrize("family", FAMILIES)
def test_iwpmd_answers_us(lab, network, ours, family):
    switch, _, guest = network
    # The guest is slow, and would otherwise connect before it has answered.
    ours.run("nft", "add table inet late; add chain inet late out { type filter hook output "
             "priority 0; }; add set inet late acked { type nf_proto; flags dynamic; }; "
             f"add rule inet late out udp dport {mapper.PORT} @th,64,4 {mapper.ACK} "
             "add @acked { meta nfproto }; "
             "add rule inet late out meta l4proto tcp meta nfproto != @acked drop")
    try:
        with expecting_a_whole_exchange(lab, switch):
            rping(guest, ours, getattr(guest, family), size=1000)
    finally:
        ours.run("nft", "delete table inet late")
    assert ours.counters()["port_mapper_redirects"] == 0


def test_we_reach_a_listener_that_iwpmd_has_moved(network, ours):
    """siw stands in for the hardware: a firewall rule leads from the mapped port to its own."""
    guest, asked, siws = network[2], 7000, 7001
    mapped = int(guest.shell(f"{sys.executable} {guest.map_port} $(cat /run/iwpmd.pid) "
                             f"{guest.ipv4} {asked}"))
    assert mapped not in (asked, siws)
    ours.run("nft", "add table ip rnic; add chain ip rnic out { type nat hook output priority 0; };"
             f"add rule ip rnic out tcp dport {mapped} dnat to {guest.ipv4}:{siws}")
    common = f"-a {guest.ipv4} -C 3 -V"
    assert "rdma-ping-2" in run_pair(guest, ours, f"rping -s {common} -p {siws}",
                                     f"rping -c -v {common} -p {asked}")
    assert ours.counters()["port_mapper_redirects"] == 1
