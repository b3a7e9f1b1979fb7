"""What verbsctl shows, and to whom."""

import re
import shutil
import subprocess

import pytest
from scapy.utils import RawPcapNgReader, RawPcapReader

from tests.harness.capture import inject, rows_of
from tests.harness.daemon_tools import (STRANGER, loopback_host, start_as, start_capture, verbsctl,
                                        verbsctl_json)
from tests.harness.lab import NOBODY, ROOT, Host, run_tool, serve, start_server, wait_for
from tests.harness.roce_packets import frame
from tests.harness.stock_tools import start_endless_traffic

HOSTILE_NAME = "a\x1b[31m\n\"b\u202e"


def ping(host, user, transport, *options):
    """Starts an rping server and its client."""
    command = ["env", f"VERBSD_DEVICES={transport}_lo", "rping", "-a", host.ipv4, *options]
    server = start_as(host, user, *command, "-s")
    server.until(lambda: any(row["pid"] == server.pid and row["state"] == "LISTEN"
                             for row in verbsctl_json(host, "res", "cm_id")["cm_id"]), "listening")
    return server, start_as(host, user, *command, "-c")


@pytest.fixture
def host(lab):
    lab.dir.chmod(0o1777)
    return loopback_host(lab, "--workers=2")


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_res_lists_objects_by_process_to_those_who_may_see_them(host, transport):
    server, client = ping(host, NOBODY, transport)
    client.until(lambda: host.counters(f"{transport}_lo")["rdma_recvs"], "pings")
    everything = verbsctl_json(host, "res")
    assert {row["pid"] for row in everything["qp"]} == {server.pid, client.pid}
    own = verbsctl_json(host, "res", "--pid", client.pid, user=NOBODY)
    (qp,), (cq,), (cm_id,) = own["qp"], own["cq"], own["cm_id"]
    assert (qp["comm"], qp["device"], qp["type"], qp["state"]) \
        == ("rping", f"{transport}_lo", "RC", "RTS")
    assert qp["peer"].startswith("127.0.0.1")
    assert (cq["poll_ctx"], cq["events"], cq["users"]) == ("adaptive", True, 2)
    assert (cm_id["state"], cm_id["dst_addr"]) == ("ESTABLISHED", "127.0.0.1:7174")
    assert (64, "local-write,remote-write,remote-read") \
        in [(mr["mrlen"], mr["access"]) for mr in own["mr"]]
    assert re.search(rf"{client.pid} +rping +65534 +{transport}_lo +{qp['lqpn']:#x} +RC +RTS",
                     verbsctl(host, "res", "qp"))

    assert verbsctl_json(host, "res", user=STRANGER) == {"qp": [], "cq": [], "mr": [], "cm_id": []}
    assert "you may see" in verbsctl(host, "debug", "--qp", qp["lqpn"], user=STRANGER, status=1)


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_a_user_captures_and_traces_only_their_own_qps(host, transport):
    path = host.lab.dir / "own.pcapng"
    readers = [start_capture(host, "capture", f"{transport}_lo", "-w", path, user=STRANGER),
               start_capture(host, "debug", user=STRANGER)]
    for user, size in ((NOBODY, "-S1111"), (STRANGER, "-S30")):
        programs = ping(host, user, transport, "-C1", size)
        for program in programs:
            program.finish()
    for reader in readers:
        reader.stop()
    packets = [packet for packet, _ in RawPcapNgReader(str(path))]
    assert any(b"rdma-ping-0" in packet for packet in packets) and max(map(len, packets)) < 200
    assert set(re.findall(r" pid (\d+) ", readers[1].output)) == {str(one.pid) for one in programs}


def test_a_capture_has_the_bytes_that_were_on_the_wire(lab):
    """Only a raw link makes the IP and UDP headers itself."""
    client, server = serve(lab.cabled_hosts(links=("af_packet", "af_packet")),
                           "--roce-bulk-leg=off")
    ours, theirs = (server.lab.dir / name for name in ("ours.pcapng", "theirs.pcap"))
    # Each end's tcpdump sees only what arrives there.
    tcpdump = server.start("tcpdump", "-Z", "root", "-i", server.netdev, "-Q", "in", "-U",
                           "--immediate-mode", "-s", "2048", "-w", theirs, "udp port 4791")
    tcpdump.until_it_says("listening on")
    capture = start_capture(client, "capture", "roce_wire1", "-w", ours)
    run_tool(server, client, "ibv_rc_pingpong -g 1 -s 3001 -n 3")
    inject(server, server.netdev, frame(server, client, pkey=0x8001))
    wait_for(lambda: client.counters()["drop_bad_pkey"], "the bad packet")
    counters = client.counters()
    wait_for(lambda: len(list(RawPcapReader(str(theirs)))) == counters["sent_pkts"], "tcpdump")
    capture.stop()
    assert capture.finish().endswith("and 0 lost to a full buffer\n")

    seen = rows_of(ours, "frame.packet_flags_direction", "infiniband.bth.opcode", "frame.comment")
    assert len(seen) == counters["sent_pkts"] + counters["rcvd_pkts"] + 1
    assert {opcode for _, opcode, _ in seen} == {"0", "1", "2", "4", "17"}
    assert [opcode for _, opcode, comment in seen if comment == "dropped by verbsd"] == ["4"]
    sent = [packet for (packet, _), (direction, *_) in zip(RawPcapNgReader(str(ours)), seen)
            if int(direction, 16) == 2]
    assert sent == [packet[14:] for packet, _ in RawPcapReader(str(theirs))]
    assert ours.stat().st_mode & 0o077 == 0


def test_a_capture_of_ones_own_qps_has_the_ack_that_was_held_back(own_hosts):
    client, server = own_hosts
    path = client.lab.scratch() / "own.pcapng"
    path.parent.chmod(0o777)
    capture = start_capture(client, "capture", "roce_wire1", "-w", path, user=STRANGER)
    start_server(server, "ibv_rc_pingpong", "-g1", "-s1", "-n50")
    start_as(client, STRANGER, "ibv_rc_pingpong", "-g1", "-s1", "-n50", server.ipv4).finish()
    capture.stop()
    sends, acks = (rows_of(path, "infiniband.bth.psn",
                           where=f"ip.src == {host.ipv4} && infiniband.bth.opcode == {opcode}")
                   for host, opcode in ((server, 4), (client, 17)))
    assert sends[-1] in acks


def test_tshark_dissects_a_capture_of_iwarp(host):
    path = host.lab.dir / "iwarp.pcapng"
    capture = start_capture(host, "capture", "iwarp_lo", "-w", path)
    for program in ping(host, (), "iwarp", "-C2", "-S65000"):
        program.finish()
    capture.stop()
    rows = rows_of(path, "iwarp_mpa.rev", "iwarp_rdma.opcode", "_ws.malformed")
    assert [revision for revision, *_ in rows[:2]] == ["2", "2"]
    opcodes = [int(code, 16) for _, codes, _ in rows if codes for code in codes.split(",")]
    assert set(opcodes) == {0, 1, 2, 3} and len(opcodes) == host.counters("iwarp_lo")["sent_pkts"]
    assert not any(malformed for *_, malformed in rows)


def test_a_reader_that_stalls_loses_records_and_holds_nobody_up(own_hosts):
    client, server = own_hosts
    with subprocess.Popen([client.lab.verbsctl, "capture", "roce_wire1"], stdout=subprocess.PIPE,
                          stderr=subprocess.PIPE,
                          env={"VERBSD_RUNTIME_DIR": str(client.runtime_dir)}) as capture:
        assert b"listening" in capture.stderr.readline()
        run_tool(server, client, "ib_write_bw -x 1 -F -s 1048576 -n 24")
        client.stop_daemon()
        summary = capture.communicate()[1].decode()
    assert re.search(r"and [1-9]\d* lost", summary) and "daemon has gone" in summary


def test_debug_follows_one_qp_to_its_failure_and_top_shows_its_traffic(own_hosts):
    client, server = own_hosts
    sending, _ = start_endless_traffic(client, server, "ib_write_bw -x 1 -F -D 100 -s 8 -t 1")
    rates = wait_for(lambda: (sample := verbsctl_json(client, "top", "--count=1", "--interval=0.1"))
                     ["devices"][0]["rx_pkts/s"] and sample, "a rate")
    assert rates["devices"][0]["tx_mbit/s"] > 0 and rates["devices"][1]["tx_pkts/s"] == 0
    assert rates["workers"][0]["busy_percent"] > 0

    (qp,) = verbsctl_json(client, "res", "qp")["qp"]
    trace = start_capture(client, "debug", "--qp", hex(qp["lqpn"]))
    trace.until_it_says("completion")
    server.stop_daemon()
    sending.finish(None)
    trace.stop()
    for words in (r"tx WRITE_ONLY psn \d+ bytes 8 address", r"rx ACKNOWLEDGE psn \d+",
                  "completion wr_id 0x0 RDMA_WRITE", "failure: .*does not answer", "state ERR",
                  r"completion wr_id 0x0 RETRY_EXC_ERR \(status 12\)"):
        assert re.search(f"roce_wire1 pid {sending.pid} QP {qp['lqpn']:#x} {words}", trace.output)
    wait_for(lambda: "[no-daemon]" in verbsctl(client, "doctor"), "the cause")


def test_a_clients_name_stays_plain_text(host):
    program = shutil.copy(shutil.which("ibv_rc_pingpong"), host.lab.dir / HOSTILE_NAME)
    server = host.start_rdma(program, "-d", "roce_lo")
    server.until(lambda: verbsctl_json(host, "res")["qp"], "a QP")
    shown = verbsctl(host, "res") + verbsctl(host, "res", "--json")
    server.until(lambda: "18515" in host.run("ss", "-Hltn"), "listening")
    host.start_rdma("ibv_rc_pingpong", "-d", "roce_lo", host.ipv4).finish(1)
    for text in (shown, host.daemon.output):
        assert r'a\x1b[31m\n\"b\xe2\x80\xae' in text and re.fullmatch("[ -~\n]*", text)


def test_doctor_names_each_fault_with_its_remedy(lab):
    host, _ = lab.cabled_hosts()

    def faults(status):
        return {finding["check"]: finding["remedy"] for finding in
                verbsctl_json(host, "doctor", status=status)
                if finding["result"] != "ok" and finding["check"] != "kernel"}

    assert "systemctl start verbsd" in faults(1)["daemon"]
    host.start_daemon("--netdev", "late0")
    assert faults(1).keys() == {"roce_late0", "iwarp_late0"}
    host.ip("link add late0 type veth peer name late1")
    wait_for(lambda: "ip link set late0 up" in faults(1)["roce_late0"], "the port")
    for netdev in ("late0", "late1"):
        host.ip(f"link set {netdev} up")
    wait_for(lambda: "ip addr add" in faults(None)["iwarp_late0"], "the carrier")
    host.ip("addr add 198.51.100.1/24 dev late0")
    wait_for(lambda: faults(None) == {}, "the address")
    assert "ok       roce_wire1: up, MTU 1024, GID 1 is 192.0.2.1" in verbsctl(host, "doctor")


def test_status_and_counters_are_tables_too(host):
    status = verbsctl(host, "status")
    for row in ("roce_lo +0 +lo +roce +none +up +4096", "iwarp_lo +1 +127.0.0.1", "1 +adaptive +0",
                "qps +0 +65536 +0 +262144 +0"):
        assert re.search(row, status)
    assert re.search("\n +drop_bad_icrc +0\n", verbsctl(host, "counters"))
    assert verbsctl_json(host, "counters", "iwarp_lo", "--nonzero") \
        == {"iwarp_lo": {"device": {}, "ports": {"1": {}}}}


def test_a_mistake_is_named(host):
    for words, advice in (("stats", "nearest is status"), ("res qps", "nearest is 'qp'"),
                          ("top --interval soon", "takes a time"), ("status -x", "expected: -x"),
                          ("debug --qp", "--qp: 1 required"), ("capture", "DEVICE is required")):
        assert advice in verbsctl(host, *words.split(), status=2)
    assert "serves: roce_lo iwarp_lo" in verbsctl(host, "capture", "eth9", status=1)


@pytest.mark.parametrize("program, page", [("verbsd", "verbsd.8"), ("verbsctl", "verbsctl.1")])
def test_the_man_page_and_the_completion_know_every_flag(lab, program, page):
    path, host = getattr(lab, program), Host(lab)
    flags = set(re.findall(r"--[a-z][a-z-]+", host.run(path, "--help")))
    manual = (ROOT / f"deploy/man/{page}.scd").read_text()
    assert flags == set(re.findall(r"--[a-z][a-z-]+", manual))
    offered = host.run("bash", "-c", f"""
        . {ROOT}/deploy/completion/{program}.bash
        for command in '' run res counters top capture debug doctor lab; do
            COMP_WORDS=({path} $command --) COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _{program} {path} -- "$command"
            echo "${{COMPREPLY[@]}}"
        done""")
    assert set(offered.split()) - {"--"} == flags
