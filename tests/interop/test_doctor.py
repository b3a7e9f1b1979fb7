"""`verbsctl doctor --peer`, and the causes that the log names, against Linux's rxe and siw."""

import pytest

from tests.harness.daemon_tools import verbsctl_json
from tests.harness.guests import Guest, SiwGuest, needs_siw
from tests.harness.lab import Lab, start_pair, start_server

OK = ("ok", "")


def network_with(installed, kind):
    with Lab(installed) as lab:
        switch = lab.switch()
        ours, guest = lab.host_on(switch, 1), kind(lab, switch)
        ours.start_daemon()
        yield switch, ours, guest


@pytest.fixture(scope="module")
def rxe(installed):
    yield from network_with(installed, Guest)


@pytest.fixture(scope="module")
def siw(installed):
    yield from network_with(installed, SiwGuest)


def try_peer(host, *arguments, status=0):
    return {row["check"].removeprefix("peer "): row
            for row in verbsctl_json(host, "doctor", "--peer", *arguments, status=status)
            if row["check"].startswith("peer")}


def results(findings):
    return {check: (row["result"], row["cause"]) for check, row in findings.items()}


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_the_path_to_rxe(rxe, family):
    _, ours, guest = rxe
    assert results(try_peer(ours, getattr(guest, family))) == {"roce": OK, "iwarp": OK, "mtu": OK}


def test_an_rxe_program_that_has_gone(rxe):
    _, ours, guest = rxe
    command = "ib_write_bw -x 1 -F -u 17 -t 1 -s 1024 -D 100"
    before = ours.counters()["rcvd_pkts"]
    _, sending = start_pair(guest, ours, f"timeout -s KILL 15 {command}", f"{command} {guest.ipv4}")
    sending.until(lambda: ours.counters()["rcvd_pkts"] > before, "traffic")
    assert "Failed status 12" in sending.finish(None)
    ours.daemon.until_it_says("[peer-qp]")


def test_a_small_hop_on_the_way_to_rxe(rxe):
    switch, ours, guest = rxe
    switch.ip(f"link set kp-{guest.name} mtu 1000")
    # A bridge would pass a GSO burst whole.
    ours.run("ethtool", "-K", "wire1", "tx-udp-segmentation", "off", "gso", "off")
    try:
        findings = try_peer(ours, guest.ipv4, status=1)
        assert results(findings) == {"roce": OK, "iwarp": OK, "mtu": ("failed", "path-mtu")}
        assert "has 100" in findings["mtu"]["finding"]
        command = "ib_write_bw -x 1 -F -u 17 -s 4096 -n 10"
        start_pair(guest, ours, f"timeout 20 {command}", f"{command} {guest.ipv4}")
        ours.daemon.until_it_says("[path-mtu]")
    finally:
        switch.ip(f"link set kp-{guest.name} mtu 1500")


@needs_siw
def test_the_path_to_siw(siw):
    _, ours, guest = siw
    assert results(try_peer(ours, guest.ipv4, "--port", 7174, status=1)) \
        == {"roce": ("failed", "no-daemon"), "iwarp": ("failed", "no-listener"), "mtu": OK}
    server = start_server(guest, "rping", "-s", "-a", guest.ipv4, "-C", "1")
    assert results(try_peer(ours, guest.ipv4, "--port", 7174)) \
        == {"roce": ("warning", "no-daemon"), "iwarp": OK, "mtu": OK}
    # The probe has not disturbed the listener.
    ours.start_rdma("rping", "-c", "-a", guest.ipv4, "-C", "1",
                    env={"VERBSD_DEVICES": "iwarp_wire1"}).finish()
    server.finish()
