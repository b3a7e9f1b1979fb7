"""Congestion control and the bulk leg, between real daemons across a bridge."""

import os

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.utils import rdpcap

from tests.harness.capture import capturing, values_of
from tests.harness.daemon_tools import worker_thread
from tests.harness.lab import (MIB, inject_fault, lose_packets, result_rows, run_tool, serve,
                               start_pair, wait_for)
from tests.harness.stock_tools import rping


def transfer(server, client, operation, count=200, options="-u 17"):
    output = run_tool(server, client, f"ib_{operation}_bw -F -x 1 -s 65536 -n {count} {options}")
    assert result_rows(output)[0][:2] == [65536, count]


@pytest.mark.parametrize("link", [None, "af_packet"])
def test_many_qps_share_a_window_that_the_peers_ring_can_hold(lab, link):
    """Both workers run under SCHED_FIFO on one core, so the receiver runs only when the sender's
    window is full, and no stall makes a QP release its share of it. The bulk leg is off because
    each leg may add its own estimate of what a long path holds."""
    client, server = serve(lab.cabled_hosts(links=(link, link)),
                           "--workers=1", "--poll=interrupt", "--roce-bulk-leg=off")
    for priority, host in enumerate((server, client), 1):
        worker = worker_thread(host.daemon.pid, 0)
        os.sched_setaffinity(worker, [min(os.sched_getaffinity(0))])
        os.sched_setscheduler(worker, os.SCHED_FIFO, os.sched_param(priority))
    run_tool(server, client, "ib_write_bw -x 1 -F -q 64 -s 8192 -n 100 -u 0")
    assert server.counters()["drop_rx_ring_full"] == 0
    # UC has no window. One message must overfill the ring, since on the workers' core the program
    # can post the next only after the receiver has emptied it.
    run_tool(server, client, f"ib_write_bw -x 1 -F -c UC -s {16 * MIB} -n 5")
    assert server.counters()["drop_rx_ring_full"] > 0


def test_ecn_marks_cause_cnps_that_the_sender_handles(lab):
    switch, client, server = lab.bridged_hosts("af_packet")
    serve([client, server])
    inject_fault([client], "ecn=2%,seed=1")
    path = lab.dir / "cnps.pcap"
    with capturing(switch, path, selection="udp port 4791 and udp[8] = 0x81"):
        transfer(server, client, "write", 50)
    notifier = server.counters()
    assert notifier["np_ecn_marked_roce_packets"] >= notifier["np_cnp_sent"] > 0
    assert client.counters()["rp_cnp_handled"] > 0
    cnp = rdpcap(str(path))[0]
    assert (cnp[IP].tos, cnp[BTH].becn, cnp[BTH].migreq) == (0, 1, 0)
    assert bytes(cnp[BTH].payload) == bytes(16)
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
    transfer(server, client, "send")
    rping(server, client, count=50, size=65000)
    assert dropped() > 0
    for host in (client, server):
        counters = host.counters()
        assert counters["bulk_legs"] == 4
        assert 0 < counters["bulk_retransmitted_pkts"] < counters["bulk_sent_pkts"] / 4


def test_one_qp_has_its_whole_window_however_many_workers_there_are(lab):
    """With no ACK timeout nothing is sent twice, and only the end of a burst has AckReq. Once
    its window is full, a QP whose peer is silent sends bursts of one packet."""
    switch, client, server = lab.bridged_hosts("af_packet")
    serve([client, server], "--workers=8", "--roce-bulk-leg=off")
    dropped = lose_packets(switch, 100, "udp dport 4791 @th,128,1 0")
    switch.run("nft", "add rule bridge loss forward udp dport 4791 drop")
    command = f"ib_write_bw -x 1 -F -u 0 -s {MIB} -t 1"
    start_pair(server, client, command, f"{command} {server.ipv4}")
    wait_for(lambda: dropped() >= 240, "a full window")
    assert dropped() <= 256


def test_with_a_standard_peer_naks_and_probes_repair_loss(lab):
    """The ACK timeout is 17 s, so that no stall of a busy machine reaches it."""
    client, server = serve(lab.cabled_hosts(links=["af_packet"] * 2), "--roce-bulk-leg=off")
    inject_fault([client, server], "drop=10%")
    for operation in ("send", "write", "read"):
        transfer(server, client, operation, 30, "-u 22 -t 1")
    counters = client.counters()
    assert counters["packet_seq_err"] > 0 and counters["roce_adp_retrans"] > 0
    assert counters["local_ack_timeout_err"] == 0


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
