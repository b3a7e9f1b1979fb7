"""Congestion control and the bulk leg, between real daemons across a bridge."""

import os

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.utils import rdpcap

from tests.harness.capture import capturing, values_of
from tests.harness.daemon_tools import worker_thread
from tests.harness.lab import lose_packets, result_rows, run_tool, serve
from tests.harness.stock_tools import rping


def transfer(server, client, operation, count=200, options="-x 1"):
    output = run_tool(server, client, f"ib_{operation}_bw -F -u 17 -s 65536 -n {count} {options}")
    assert result_rows(output)[0][:2] == [65536, count]


@pytest.mark.parametrize("link", [None, "af_packet"])
def test_many_qps_share_a_window_that_the_peers_ring_can_hold(lab, link):
    """Both workers run under SCHED_FIFO on one core, so the receiver runs only when the sender's
    window is full, and no stall makes a QP release its share of it. The bulk leg is off because it
    ignores that window: each leg may add its own estimate of what the path holds."""
    client, server = serve(lab.cabled_hosts(links=(link, link)),
                           "--workers=1", "--poll=interrupt", "--roce-bulk-leg=off")
    for priority, host in enumerate((server, client), 1):
        worker = worker_thread(host.daemon.pid, 0)
        os.sched_setaffinity(worker, [min(os.sched_getaffinity(0))])
        os.sched_setscheduler(worker, os.SCHED_FIFO, os.sched_param(priority))
    command = "ib_write_bw -x 1 -F -q 64 -s 8192 -n 100 -u 0"
    run_tool(server, client, command)
    assert server.counters()["drop_rx_ring_full"] == 0
    # UC has no window.
    run_tool(server, client, f"{command} -c UC")
    assert server.counters()["drop_rx_ring_full"] > 0


def test_ecn_marks_cause_cnps_that_the_sender_handles(lab):
    switch, client, server = lab.bridged_hosts("af_packet")
    serve([client, server])
    switch.run("nft", "add table bridge marks; "
               "add chain bridge marks forward { type filter hook forward priority 0; }; "
               "add rule bridge marks forward udp dport 4791 ip ecn ect0 "
               "numgen random mod 100 < 2 ip ecn set ce")
    path = lab.dir / "cnps.pcap"
    with capturing(switch, path, selection="udp port 4791 and udp[8] = 0x81"):
        transfer(server, client, "write", 50)
    notifier = server.counters()
    assert notifier["np_ecn_marked_roce_packets"] >= notifier["np_cnp_sent"] > 0
    assert client.counters()["rp_cnp_handled"] > 0
    cnp = rdpcap(str(path))[0]
    assert (cnp[IP].tos, cnp[BTH].becn, bytes(cnp[BTH].payload)) == (0, 1, bytes(16))
    sent = bytes(cnp)
    cnp[BTH].icrc = None
    assert bytes(cnp) == sent


@pytest.mark.parametrize("link", ["af_packet", "socket"])
def test_the_bulk_leg_repairs_loss_with_and_without_the_cm(lab, link):
    switch, client, server = lab.bridged_hosts(link)
    serve([client, server], "--workers=2")
    dropped = lose_packets(switch, 5)
    transfer(server, client, "write")
    transfer(server, client, "read")
    rping(server, client, count=50, size=65000)
    assert dropped() > 0
    for host in (client, server):
        counters = host.counters()
        assert counters["bulk_legs"] == 3
        assert 0 < counters["bulk_retransmitted_pkts"] < counters["bulk_sent_pkts"] / 4


@pytest.mark.parametrize("refuser", [0, 1], ids=["client", "server"])
def test_with_the_settings_off_at_one_end_the_connection_is_standard(lab, refuser):
    switch, *hosts = lab.bridged_hosts("af_packet")
    serve([hosts[refuser]], "--roce-bulk-leg=off", "--roce-ecn=off")
    serve([hosts[1 - refuser]])
    path = lab.dir / "standard.pcap"
    with capturing(switch, path):
        for operation in ("write", "read"):
            transfer(hosts[1], hosts[0], operation, 5)
    assert (hosts[0].counters()["bulk_offers"] > 0) == (refuser == 1)
    connected = "infiniband.bth.destqp != 1"
    opcodes = {int(opcode) for opcode in values_of(path, connected, "infiniband.bth.opcode")}
    assert {6, 7, 8, 12, 14} <= opcodes <= set(range(0x12))
    assert values_of(path, f"not infiniband or ({connected} and udp.payload[8] & 0x7f)") == []
    assert set(values_of(path, f"ip.src == {hosts[refuser].ipv4}", "ip.dsfield.ecn")) == {"0"}
