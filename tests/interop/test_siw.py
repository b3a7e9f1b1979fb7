"""verbsd against Linux's siw in a QEMU guest, in each role."""

import os
import sys

import pytest

from tests import gtest
from tests.e2e.test_api import let_the_write_arrive, unpack_suite
from tests.interop.test_rxe import Guest
from tests.iwarp import OnIwarp
from tests.lab import result_rows, run_pair, run_tool, wait_for

MODULE = os.environ.get("VERBSD_SIW_MODULE")
pytestmark = pytest.mark.skipif(
    not MODULE, reason="Debian's kernels lack siw: name a siw.ko in VERBSD_SIW_MODULE")

# The daemon's options, and siw's.
SETTINGS = {
    "crc": ([], {}),
    "no-crc": (["--iwarp-crc=off", "--iwarp-peer-to-peer=off"], {}),
    "siw-wants-crc-and-rtr": (["--iwarp-crc=off"], {"mpa_crc_required": 1, "peer_to_peer": 1}),
}


def give_siw_time(switch):
    """siw sends its MPA reply before it starts to watch the socket, and an FPDU that comes between
    the two lies unread until the next. An emulated CPU makes that gap wide. So for 300 ms after
    each of its replies, the switch drops what answers it. siw also fails a Send if the peer's
    close comes before it has returned from sending, so each FIN gets through only at its second
    try."""
    is_reply = f"@th,256,80 0x{b'MPA ID Rep'.hex()}"  # After a header with timestamps.
    switch.run("nft", "add table bridge accepting; add set bridge accepting ports "
               "{ type inet_service; flags dynamic, timeout; timeout 300ms; }; "
               "add chain bridge accepting forward { type filter hook forward priority 1; }; "
               f'add rule bridge accepting forward iifname "kp-*" meta l4proto tcp {is_reply} '
               "update @ports { tcp dport }; "
               "add rule bridge accepting forward tcp sport @ports drop")
    switch.run("nft", "add set bridge accepting had_fin "
               "{ type inet_service . inet_service; flags dynamic, timeout; timeout 10s; }; "
               'add rule bridge accepting forward oifname "kp-*" tcp flags & fin == fin '
               "tcp sport . tcp dport != @had_fin add @had_fin { tcp sport . tcp dport } drop")


class SiwGuest(Guest):
    is_iwarp = True

    def __init__(self, lab, switch, number=2, options=()):
        super().__init__(lab, switch, "--siw", MODULE, *options, number=number)

    def configure(self, wanted):
        for name in ("mpa_crc_required", "peer_to_peer"):
            self.start_rdma("sh", "-c", f"echo {wanted.get(name, 0)} "
                            f">/sys/module/siw/parameters/{name}").finish()


@pytest.fixture(scope="module")
def network(shared_lab):
    switch = shared_lab.switch()
    give_siw_time(switch)
    return OnIwarp(shared_lab.host_on(switch, 1)), SiwGuest(shared_lab, switch)


@pytest.fixture(scope="module", params=SETTINGS)
def ends(network, request):
    ours, guest = network
    options, parameters = SETTINGS[request.param]
    guest.configure(parameters)
    ours.start_daemon(*options)
    yield network
    ours.stop_daemon()


@pytest.fixture(params=["verbsd-serves", "siw-serves"])
def roles(ends, request):
    """The server, then the client."""
    before = ends[0].counters()["rcvd_pkts"] + ends[0].counters()["sent_pkts"]
    yield ends if request.param == "verbsd-serves" else ends[::-1]
    assert ends[0].counters()["rcvd_pkts"] + ends[0].counters()["sent_pkts"] > before


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_rping(roles, family):
    common = f"-a {getattr(roles[0], family)} -C 5 -V -S 9000"
    assert "rdma-ping-4" in run_pair(*roles, f"rping -s {common}", f"rping -c -v {common}")


def test_a_program_whose_server_speaks_first(roles):
    address = roles[0].ipv4
    assert "return status 0" in run_pair(*roles, f"ucmatose -b {address}", f"ucmatose -s {address}")


@pytest.mark.parametrize("command", [
    "write_bw -s 1048576 -n 10", "read_bw -s 1048576 -n 10", "send_bw -s 65536 -n 50",
    "write_lat -n 50 -I 0", "read_lat -n 50", "send_lat -n 50 -I 0"])
def test_perftest(roles, command):
    assert len(result_rows(run_tool(*roles, f"ib_{command} -R -F"))) == 1


@pytest.mark.parametrize("operation, error", [
    ("write-bad-rkey", "ddp_tagged_invalid_stag"),
    ("read-bad-rkey", "rdmap_protection_invalid_stag"),
    ("no-receive", "ddp_untagged_no_buffer")])
def test_terminate(ends, roles, operation, error):
    ours, program = ends[0], gtest.program("cm-peer")
    counter = f"terminate_{'sent' if roles[0] is ours else 'rcvd'}_{error}"
    before = ours.counters()[counter]
    output = run_pair(*roles, f"{program} serve-once {roles[0].ipv4}",
                      f"{program} {operation} {roles[0].ipv4}")
    wait_for(lambda: ours.counters()[counter] == before + 1, counter)
    assert "ended:" in output
    if roles[1] is ours:
        assert {"write-bad-rkey": "event=3", "read-bad-rkey": "send=10",
                "no-receive": "event=2"}[operation] in output


def test_rdma_cores_suite_reads_a_writes_target_too_soon_on_siw_too(lab):
    """Both ends are in the guest, so verbsd has no part in it. The delay makes the race certain."""
    runner = unpack_suite(lab.dir)
    # The suite looks for the interface in a folder that siw lacks.
    base = runner.with_name("base.py")
    base.write_text(base.read_text().replace("/sys/class/infiniband/{}/device/net/",
                                             "/sys/class/net/"))
    guest = SiwGuest(lab, lab.switch(), options=["--share", lab.dir])
    guest.shell("tc qdisc add dev lo root netem delay 1s")
    command = (sys.executable, "-B", runner, "--dev", "siw0", "--gid", "0",
               "test_rdmacm.CMTestCase.test_rdmacm_async_write")
    assert f"Data validation failure: expected {'c' * 1024}, received {'s' * 1024}\n" \
        in guest.start(*command).finish(1)
    let_the_write_arrive(lab.dir)
    assert guest.start(*command).finish().endswith("\nOK\n")
