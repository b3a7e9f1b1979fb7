"""What an operator uses to find trouble: doctor, `res qp`, top and debug."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import gtest
from tests.harness.daemon_tools import STRANGER, start_capture, verbsctl, verbsctl_json
from tests.harness.lab import NOBODY, Lab, lose_packets, serve, start_server, wait_for


def connect(hosts, *options):
    """Connects two one-qp programs. Returns them, and a function that starts their requests."""
    directory = hosts[0].lab.scratch()
    ends = [host.start_rdma(gtest.program("one-qp"), directory / f"{n}", directory / f"{1 - n}",
                            *words.split()) for n, (host, words) in enumerate(zip(hosts, options))]
    for end in ends:
        end.until_it_says("connected")
    return ends, (directory / "go").touch


def complaints(host, *words, **options):
    return [row for row in verbsctl_json(host, "doctor", *words, **options)
            if row["result"] != "ok" and row["check"] != "kernel"]


def test_res_and_top_show_a_stuck_qp_and_its_cause(own_hosts):
    client, server = own_hosts
    _, go = connect(own_hosts, "count=5 size=100 receives=3", "receives=2")
    go()
    (qp,) = wait_for(lambda: [qp for qp in client.report("res qp")["qp"] if qp["cause"]], "a stall")
    assert {name: qp[name] for name in ("mtu", "sq_used", "sq_size", "rq_used", "rq_size", "wrs",
                                        "last_error", "cause")} \
        == {"mtu": 1024, "sq_used": 3, "sq_size": 16, "rq_used": 3, "rq_size": 16, "wrs": 2,
            "last_error": "", "cause": "no-receives"}
    assert qp["oldest_ms"] >= 2000
    assert qp["counters"]["rdma_sends"] == 2 and qp["counters"]["rnr_nak_retry_err"] > 0
    assert qp["tx_pkts"] > qp["resent"] > 0
    (theirs,) = server.report("res qp")["qp"]
    assert theirs["oldest_ms"] == theirs["rq_used"] == 0
    assert theirs["drops"] >= theirs["counters"]["out_of_buffer"] > 0
    assert re.search(rf"one-qp +roce_wire1 +{qp['lqpn']:#x} +RTS +192.0.2.2 +1024 +3 +3 +\d{{4}}.*"
                     "no-receives", verbsctl(client, "top", "--count=1", "--interval=10ms"))
    assert client.device()["stalled_qps"] == 1

    server.stop_daemon()
    wait_for(lambda: [(qp["last_error"], qp["cause"], qp["sq_used"], qp["oldest_ms"])
                      for qp in client.report("res qp")["qp"]]
             == [("RETRY_EXC_ERR", "no-daemon", 0, 0)], "the failure's cause")
    wait_for(lambda: client.device()["stalled_qps"] == 0, "the stall to end")


def test_an_iwarp_qp_has_counters_too(own_hosts):
    client, server = own_hosts
    command, env = f"rping -a {server.ipv4} -S 5000".split(), "VERBSD_DEVICES=iwarp_wire{}".format
    start_server(server, "env", env(2), *command, "-s")
    client.start_rdma("env", env(1), *command, "-c")
    (qp,) = wait_for(lambda: [qp for qp in client.report("res qp")["qp"] if qp["wrs"] > 10],
                     "pings")
    assert 500 < qp["mtu"] < 1500 and min(qp["tx_pkts"], qp["rx_pkts"]) > 10
    assert 10 < qp["counters"]["tcp_out_segs"] <= client.counters("iwarp_wire1")["tcp_out_segs"]


def test_doctor_judges_only_the_recent_past_and_only_what_the_user_may_see(own_hosts):
    client, server = own_hosts
    client.start(*NOBODY, client.lab.verbsctl, "run", "rping", "-c", "-a", server.ipv4).finish(255)
    for user in ((), NOBODY):
        (finding,) = complaints(client, user=user)
        assert finding["cause"] == "no-listener" and "(rping)" in finding["finding"]
    for host in own_hosts:
        (finding,) = complaints(host, user=STRANGER)
        assert "sudo" in finding["remedy"] and not re.search(r"rping|192\.0", str(finding))
    wait_for(lambda: not complaints(client, "--since", "300ms"), "the failure to grow old")
    assert complaints(client, "--since", "1h")


def test_debug_shows_each_kind_of_drop(own_hosts):
    client, server = own_hosts
    traces = [start_capture(host, "debug") for host in own_hosts]
    strangers = start_capture(server, "debug", user=STRANGER)
    for ours, theirs, line in [
            ("ud=1 count=1 wrong_qkey=1", "ud=1",
             r"QP 0x\w+ rx SEND_ONLY .* dropped: drop_bad_qkey"),
            ("count=1 rnr_retry=0", "receives=0",
             r"QP 0x\w+ rx SEND_ONLY .* dropped: out_of_buffer"),
            ("count=1 wrong_qp=256", "",
             r"wire2 rx SEND_ONLY .* from 192.0.2.1 for QP 0x\w+ dropped: drop_unknown_qp")]:
        connect(own_hosts, ours, theirs)[1]()
        traces[1].until(lambda: re.search(line, traces[1].output), line)
    assert not re.search(r"rx SEND_ONLY(?!.*dropped)", traces[1].output)

    (sender, _), go = connect(own_hosts, "count=1 size=77", "")
    for host, direction in zip(own_hosts, ("out", "in")):
        verbsctl(host, "fault", "add", f"drop=100%,nth=1,opcode=send,direction={direction}"
                 + (f",pid={sender.pid}" if host is client else ""))
    go()
    sender.until_it_says("status 0")
    for trace, way in zip(traces, ("tx", "rx")):
        line = f"{way} SEND_ONLY .* dropped: an injected fault"
        trace.until(lambda: re.search(line, trace.output), line)
    strangers.stop()
    assert "SEND_ONLY" not in strangers.output


def test_a_flood_of_bad_packets_and_failed_connections_is_a_few_lines(own_hosts):
    client, server = own_hosts
    for number in range(10, 110):
        client.ip(f"addr add 192.0.2.{number}/24 dev wire1")
        with client.entered(), socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.bind((f"192.0.2.{number}", 0))
            for _ in range(20):
                udp.sendto(b"not RoCE", (server.ipv4, 4791))
    client.start_rdma("cmtime", "-s", server.ipv4, "-c", "300").finish(None)
    server.daemon.until_it_says("packets from other senders: drop_truncated")
    server.daemon.until_it_says("[no-listener]")
    assert client.counters()["cm_rejected"] > 100
    for host in own_hosts:
        assert host.daemon.output.count("[no-listener]") <= 3
    assert server.daemon.output.count("drop_truncated") <= 35


def firewall(host, rule):
    host.run("nft", "add table inet t; "
             "add chain inet t input { type filter hook input priority 0; }; "
             f"add rule inet t input {rule}")


def shrink_hop(switch, _):
    switch.ip("link set port2 mtu 1500")


def listen_on_iwarp(_, server):
    start_server(server, "rping", "-s", env={"VERBSD_DEVICES": "iwarp_wire2"})


# Each has a change to the network, doctor's arguments, and each check's result and cause.
OK = ("ok", "")
PATHS = {
    "healthy": (None, "192.0.2.2", {"roce": OK, "iwarp": OK, "mtu": OK}),
    "healthy IPv6": (None, "fd00::2", {"roce": OK, "iwarp": OK, "mtu": OK}),
    "small hop": (shrink_hop, "192.0.2.2",
                  {"roce": OK, "iwarp": OK, "mtu": ("failed", "path-mtu")}),
    "small IPv6 hop": (shrink_hop, "fd00::2", {"roce": OK, "iwarp": OK,
                                               "mtu": ("failed", "path-mtu")}),
    "no daemon": (lambda _, server: server.stop_daemon(), "192.0.2.2",
                  {"roce": ("failed", "no-daemon"), "iwarp": OK, "mtu": OK}),
    "firewall": (lambda _, server: firewall(server, "udp dport 4791 drop"), "192.0.2.2",
                 {"roce": ("failed", "firewall"), "iwarp": OK, "mtu": OK}),
    "only RoCE let in": (
        lambda _, server: firewall(server, "meta l4proto { tcp, udp } th dport != 4791 drop"),
        "192.0.2.2 --port 7174",
        {"roce": OK, "iwarp": ("failed", "firewall"), "mtu": ("warning", "")}),
    "loss": (lambda switch, _: lose_packets(switch, 20), "192.0.2.2",
             {"roce": ("warning", "loss"), "iwarp": OK, "mtu": OK}),
    "no host": (None, "192.0.2.9", {"roce": ("failed", "host-down"),
                                    "iwarp": ("failed", "host-down")}),
    "listener": (listen_on_iwarp, "192.0.2.2 --port 7174", {"roce": OK, "iwarp": OK, "mtu": OK}),
    "no listener": (None, "192.0.2.2 --port 7174",
                    {"roce": OK, "iwarp": ("failed", "no-listener"), "mtu": OK}),
}


def try_path(installed, change, arguments, _):
    """Returns doctor's findings about the peer, and the peer's log."""
    with Lab(installed) as lab:
        switch = lab.switch()
        client, server = serve([lab.host_on(switch, number, mtu=9000) for number in (1, 2)])
        if change:
            change(switch, server)
        findings = verbsctl_json(client, "doctor", "--peer", *arguments.split(), user=NOBODY,
                                 status=None)
        server.stop_daemon()
        return {row["check"].removeprefix("peer "): row for row in findings
                if row["check"].startswith("peer")}, server.daemon.output


@pytest.fixture(scope="module")
def paths(installed, request):
    """The probes spend their time waiting, so several run at once."""
    chosen = [item.callspec.params["path"] for item in request.session.items
              if item.originalname == "test_doctor_tries_the_path_to_a_peer"]
    with ThreadPoolExecutor(6) as pool:
        yield {name: pool.submit(try_path, installed, *PATHS[name]) for name in chosen}


@pytest.mark.parametrize("path", PATHS)
def test_doctor_tries_the_path_to_a_peer(paths, path):
    findings, peers_log = paths[path].result()
    assert {check: (row["result"], row["cause"]) for check, row in findings.items()} \
        == PATHS[path][2], findings
    if PATHS[path][0] is shrink_hop:
        assert "has 1500 bytes" in findings["mtu"]["finding"]
        assert "ip link set wire1 mtu 1500" in findings["mtu"]["remedy"]
    assert "warning" not in peers_log


@pytest.mark.parametrize("address, says", [("192.0.2.1", "own address"), ("224.0.0.1", "one host"),
                                           ("198.51.100.1", "no route"), ("", "--peer '':")])
def test_doctor_refuses_what_is_no_peer(pair, address, says):
    assert says in verbsctl(pair[0], "doctor", "--peer", address, status=1)


def test_a_private_daemon_sends_no_probe(user):
    output = user.start_rdma(user.lab.verbsctl, "doctor", "--peer", "192.0.2.2").finish(1)
    assert "reaches only this host" in output
