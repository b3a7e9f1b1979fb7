"""verbsd against Linux's siw in a QEMU guest, in each role."""

import sys

import pytest

from tests.harness import gtest
from tests.harness.guests import SiwGuest, needs_siw
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import FAMILIES, result_rows, run_pair, run_tool, wait_for
from tests.harness.rdma_core_suite import patch_write_race, unpack_suite
from tests.harness.stock_tools import many_connections, rping

pytestmark = needs_siw

# The daemon's options, and siw's.
SETTINGS = {
    "crc": ([], {}),
    "no-crc": (["--iwarp-crc=off", "--iwarp-peer-to-peer=off"], {}),
    "siw-wants-crc-and-rtr": (["--iwarp-crc=off"], {"mpa_crc_required": 1, "peer_to_peer": 1}),
}


@pytest.fixture(scope="module")
def network(shared_lab):
    switch = shared_lab.switch()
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
    before = ends[0].counters()["cm_established"]
    yield ends if request.param == "verbsd-serves" else ends[::-1]
    assert ends[0].counters()["cm_established"] > before


@pytest.mark.parametrize("family", FAMILIES)
def test_rping(roles, family):
    rping(*roles, getattr(roles[0], family), size=9000)


def test_200_connections_in_a_row_all_carry_their_data(roles):
    many_connections(*roles, 200, most_messages=3)


def test_connections_that_end_at_once_leave_the_guest_running(roles):
    many_connections(*roles, 50, most_messages=0)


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
    # The suite looks for the interface in a directory that siw lacks.
    base = runner.with_name("base.py")
    base.write_text(base.read_text().replace("/sys/class/infiniband/{}/device/net/",
                                             "/sys/class/net/"))
    guest = SiwGuest(lab, lab.switch(), share=lab.dir)
    guest.shell("tc qdisc add dev lo root netem delay 1s")
    command = (sys.executable, "-B", runner, "--dev", "siw0", "--gid", "0",
               "test_rdmacm.CMTestCase.test_rdmacm_async_write")
    assert f"Data validation failure: expected {'c' * 1024}, received {'s' * 1024}\n" \
        in guest.start(*command).finish(1)
    patch_write_race(lab.dir)
    assert guest.start(*command).finish().endswith("\nOK\n")
