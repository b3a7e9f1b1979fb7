"""verbsd against Linux's rxe in a QEMU guest, over each link and in each role."""

import pytest

from tests.harness.capture import capturing, values_of
from tests.harness.guests import Guest
from tests.harness.lab import (FAMILIES, SHARED_LINKS, is_rping_exit_race, preloading, result_rows,
                               run_pair, run_tool, start_gated, wait_for)
from tests.harness.stock_tools import rping


@pytest.fixture(scope="module")
def network(shared_lab):
    switch = shared_lab.switch()
    return switch, Guest(shared_lab, switch)


@pytest.fixture(scope="module", params=[*SHARED_LINKS, "dpdk"])
def ends(network, request):
    switch, guest = network
    ours = switch.lab.host_on(switch, 11 + request.param_index, link=request.param)
    ours.start_daemon()
    yield ours, guest
    ours.stop_daemon()


@pytest.fixture(params=["verbsd-serves", "rxe-serves"])
def roles(ends, request):
    """The server, then the client."""
    ours = ends[0]
    before = ours.counters()
    yield ends if request.param == "verbsd-serves" else ends[::-1]
    after = ours.counters()
    assert after["rcvd_pkts"] + after["sent_pkts"] > before["rcvd_pkts"] + before["sent_pkts"]
    assert [name for name in after if name.startswith("drop_bad") and after[name]] == []


@pytest.mark.parametrize("command", ["rc -g 0", "rc -g 1 -s 3001", "rc -g 2 -e", "uc -g 1",
                                     "uc -g 2", "ud -g 1", "ud -g 2", "srq -g 1"])
def test_pingpong(roles, command):
    kind, options = command.split(" ", 1)
    output = run_tool(*roles, f"ibv_{kind}_pingpong -c -n 50 {options}")
    assert "50 iters in" in output


@pytest.mark.parametrize("command", [
    "write_bw -s 1048576 -n 10", "read_bw -s 1048576 -n 10", "send_bw -s 65536 -n 50",
    "atomic_bw -n 200", "write_lat -n 50", "read_lat -n 50", "send_lat -n 50",
    "atomic_lat -n 50 -A CMP_AND_SWAP"])
def test_perftest(roles, command):
    assert len(result_rows(run_tool(*roles, f"ib_{command} -x 1 -F -u 17"))) == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("server_command, client_command, wanted", [
    ("rping -s -a {} -C 5 -V -S 9000", "rping -c -a {} -C 5 -V -v -S 9000", "rdma-ping-4"),
    ("ucmatose -b {} -c 3", "ucmatose -s {} -c 3", "return status 0"),
    ("udaddy -b {}", "udaddy -s {}", "return status 0"),
], ids=["rping", "ucmatose", "udaddy"])
def test_cm_tool(roles, family, server_command, client_command, wanted):
    ip = getattr(roles[0], family)
    assert wanted in run_pair(*roles, server_command.format(ip), client_command.format(ip))


def test_rxe_answers_the_socket_links_gso_probe_and_accepts_its_bursts(network):
    switch, guest = network
    ours = switch.lab.host_on(switch, 1, link="socket")
    ours.start_daemon()
    rping(guest, ours, count=10, size=30000)
    assert ours.counters()["gso_pkts"] > 100
    ours.stop_daemon()


def test_rxe_is_offered_the_bulk_leg_and_sees_only_standard_packets(network):
    switch, guest = network
    ours = switch.lab.host_on(switch, 3, link="af_packet")
    ours.start_daemon("--roce-bulk-leg=on")
    path = switch.lab.dir / "standard.pcap"
    with capturing(switch, path, "port3", "udp port 4791"):
        for operation in ("write", "read"):
            run_tool(guest, ours, f"ib_{operation}_bw -x 1 -F -u 17 -s 65536 -n 10")
        rping(ours, guest, size=30000)
    counters = ours.counters()
    ours.stop_daemon()
    assert counters["bulk_offers"] >= 3 and counters["bulk_legs"] == 0
    connected = "infiniband.bth.destqp != 1"
    opcodes = {int(opcode) for opcode in values_of(path, connected, "infiniband.bth.opcode")}
    assert {6, 7, 8, 12, 14} <= opcodes <= set(range(0x12))
    assert values_of(path, f"not infiniband or ({connected} and udp.payload[8] & 0x7f)") == []
    assert set(values_of(path, f"not ({connected})", "infiniband.bth.opcode")) == {"100"}


def test_a_request_with_no_listener_is_rejected(roles):
    server, client = roles
    output = client.start_rdma("rping", "-c", "-a", server.ipv4).finish(None)
    assert "RDMA_CM_EVENT_REJECTED, error 8" in output


def test_mckey(roles):
    receiver, sender = roles
    receiving = receiver.start_rdma("stdbuf", "-oL", "mckey", "-m", "239.1.1.1",
                                    "-b", receiver.ipv4)
    wait_for(lambda: "joined" in receiving.output, "the join")
    sending, release = start_gated(sender, "mckey", "-m", "239.1.1.1", "-b", sender.ipv4, "-s")
    assert "return status 0" in receiving.finish()
    release()
    sending.finish()


def test_rpings_race_at_exit_shows_on_rxe_too(network):
    """Both ends are in the guest, so verbsd has no part in it."""
    guest = network[1]
    command = *preloading("late-event-thread"), "rping", "-a", guest.ipv4, "-C3", "-Vv"
    serving = guest.start(*command, "-s")
    serving.until(guest.is_listening, "listening", 120)
    for end in (guest.start(*command, "-c"), serving):
        output = end.finish()
        assert end.popen.returncode == 255 and is_rping_exit_race(output)
        assert "rdma-ping-2" in output
