"""The daemon's life cycle: starting, bad commands, clients that die, and its own death."""

import contextlib
import errno
import os
import random
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from tests.harness import gtest
from tests.harness.lab import NOBODY, result_rows, run_tool, start_server, wait_for
from tests.harness.raw_client import ABI_VERSION, OPEN_CM, OPEN_DEVICE, UCMA, UVERBS, RawClient
from tests.harness.stock_tools import start_endless_traffic


@pytest.mark.parametrize("context", ["busy", "interrupt", "adaptive"])
def test_each_poll_context_moves_data_and_only_busy_never_sleeps(lab, context):
    client, server = lab.cabled_hosts()
    client.start_daemon("--poll", context)
    server.start_daemon()
    assert "iters in" in run_tool(server, client, "ibv_rc_pingpong -g 1 -n 50 -c")
    worker = next(task for task in Path(f"/proc/{client.daemon.pid}/task").iterdir()
                  if (task / "comm").read_text().strip() == "verbsd-w0")
    state = "running" if context == "busy" else "sleeping"
    wait_for(lambda: all(state in (worker / "status").read_text() for _ in range(200)), state)


@pytest.mark.parametrize("options, prefix, message", [
    (["--netdev", "wire1", "--link", "af_packet"], ["setpriv", "--bounding-set=-net_raw"],
     "CAP_NET_RAW"),
])
def test_a_daemon_that_cannot_start_says_why(lab, options, prefix, message):
    host, _ = lab.cabled_hosts()
    assert message in host.run(*prefix, lab.verbsd, *options, status=1)


def test_a_second_daemon_is_refused_the_runtime_directory_and_the_interface(own_hosts):
    host = own_hosts[0]
    command = [host.lab.verbsd, "--netdev", host.netdev]
    assert "another daemon serves" in host.run(*command, status=1)
    elsewhere = {"VERBSD_RUNTIME_DIR": str(host.lab.dir / "second")}
    assert "UDP port 4791" in host.run(*command, env=elsewhere, status=1)
    assert "PORT_ACTIVE" in host.start_rdma("ibv_devinfo").finish()


def test_a_daemon_removes_its_own_files_and_no_others(lab):
    host, _ = lab.cabled_hosts()
    notes = host.runtime_dir / "sys" / "notes"
    notes.parent.mkdir(parents=True)
    notes.touch()
    host.start_daemon()
    host.stop_daemon()
    assert {path.name for path in host.runtime_dir.rglob("*")} == {
        "lock", "next-index", "scope", "sys", "notes"}


def test_a_program_of_another_user_is_served_with_only_ld_preload(own_hosts):
    client, server = own_hosts
    command = [*NOBODY, "env", f"LD_PRELOAD={client.lab.shim}", "ibv_rc_pingpong", "-g1", "-c"]
    serving = server.start(*command)
    serving.until(server.is_listening, "listening")
    assert "1000 iters in" in client.run(*command, server.ipv4)
    assert "1000 iters in" in serving.finish()


def test_without_a_gid_the_program_fails_at_once_and_the_log_says_why(own_hosts):
    client, server = own_hosts
    start_server(server, "ibv_rc_pingpong")
    client.start_rdma("ibv_rc_pingpong", server.ipv4).finish(1)
    assert "ibv_rc_pingpong -g 1" in server.daemon.output


def test_a_killed_client_leaves_nothing_and_its_peer_is_told_why(own_hosts):
    client, server = own_hosts
    proc = Path(f"/proc/{server.daemon.pid}")

    def usage():
        return server.descriptors(), (proc / "maps").read_text().count("memfd:verbsd")

    idle = usage()
    server.share_pages = True
    sending, serving = start_endless_traffic(client, server)
    serving.popen.kill()
    assert "Failed status 12" in sending.finish(None)
    wait_for(lambda: all(now <= then for now, then in zip(usage(), idle)),
             "descriptors and mappings to go")
    assert server.resources() == {}
    client.daemon.until_it_says("RETRY_EXC_ERR")
    line = next(line for line in client.daemon.output.splitlines() if "RETRY_EXC_ERR" in line)
    assert "QP 0x" in line and server.ipv4 in line and "[peer-qp]" in line
    assert result_rows(run_tool(server, client, "ib_write_bw -x 1 -F -n 10"))


def test_packets_that_no_longer_fit_the_interface_are_counted(own_hosts):
    client, server = own_hosts
    sending, _ = start_endless_traffic(client, server)
    client.ip(f"link set {client.netdev} mtu 1000")
    assert "Failed status 12" in sending.finish(None)
    assert client.counters()["drop_tx_failed"] > 0


def test_traffic_resumes_after_the_receiver_stalls(own_hosts):
    client, server = own_hosts
    start_endless_traffic(client, server, "ib_write_bw -x 1 -F -D 100 -q 64 -u 16")
    os.kill(server.daemon.pid, signal.SIGSTOP)
    before = client.counters()["local_ack_timeout_err"]
    wait_for(lambda: client.counters()["local_ack_timeout_err"] > before, "a timeout")
    os.kill(server.daemon.pid, signal.SIGCONT)
    received = server.counters()["rcvd_pkts"]
    wait_for(lambda: server.counters()["rcvd_pkts"] > received + 10000, "traffic to resume")
    assert client.counters()["req_cqe_error"] == 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_when_the_daemon_dies_no_program_hangs(own_hosts, how):
    client, server = own_hosts
    blocked, _ = start_endless_traffic(client, server, "ibv_rc_pingpong -g1 -e -n1000000 -p18600")
    polling, _ = start_endless_traffic(client, server)
    polling.until(lambda: server.counters()["rx_write_requests"], "traffic")
    watching = client.start_rdma("stdbuf", "-oL", "ibv_asyncwatch")
    watching.until_it_says("async event FD")
    listening = start_server(client, "rping", "-s", "-a", client.ipv4)

    client.daemon.popen.send_signal(how)
    for program in (polling, blocked, watching, listening):
        program.finish(None, seconds=30)
    assert "IBV_EVENT_DEVICE_FATAL" in watching.output

    client.daemon.finish(0 if how == signal.SIGTERM else -how)
    client.start_daemon()
    assert "PORT_ACTIVE" in client.start_rdma("ibv_devinfo").finish()


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_a_program_outlives_the_daemon_and_opens_the_device_again(lab, transport):
    host, _ = lab.cabled_hosts()
    host.start_daemon()
    case = "Staged.EveryCallReturnsWhenTheDaemonDiesAndTheDeviceOpensAgain"
    program = host.start_rdma(*gtest.command("api-tests", case),
                              env={"VERBSD_DEVICES": f"{transport}_{host.netdev}"})
    program.until_it_says("waiting")
    host.daemon.kill()
    program.until_it_says("survived")
    host.start_daemon()
    gtest.check(program.finish())


def test_a_thread_that_asks_for_an_event_while_its_channel_is_being_closed_sleeps(lab):
    """rping 44 closes the channel under its event thread, which exits if the call returns."""
    host, _ = lab.cabled_hosts()
    host.start_daemon()
    case = "Staged.AskingForAnEventWhileTheChannelIsBeingClosed"
    program = host.start_rdma(*gtest.command("api-tests", case), stdin=subprocess.PIPE)
    program.until_it_says("opened")
    host.daemon.popen.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, host.daemon.pid, os.WSTOPPED)
    program.popen.stdin.close()
    program.until_it_says("asked")
    host.daemon.popen.send_signal(signal.SIGCONT)
    gtest.check(program.finish())


def test_a_shim_and_a_daemon_of_different_versions_say_so(lab):
    host, _ = lab.cabled_hosts()
    host.start_daemon()
    assert RawClient(host).call(OPEN_DEVICE, version=99) == errno.EPROTO
    assert f"ABI version 99, and this daemon has {ABI_VERSION}" in host.daemon.output

    path = host.runtime_dir / "control.sock"
    path.unlink()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as newer:
        newer.settimeout(0.05)
        newer.bind(str(path))
        newer.listen()
        program = host.start("env", f"LD_PRELOAD={lab.shim}", "ibv_devinfo", "-d", "roce_wire1")
        while program.running:
            with contextlib.suppress(TimeoutError), newer.accept()[0] as connection:
                if connection.recv(4096):
                    connection.send(struct.pack("I", 99))
    assert f"the daemon has ABI version 99 and the shim has {ABI_VERSION}" in program.finish(None)


def test_bad_requests_get_an_errno_and_a_counter(own_hosts):
    client, server = own_hosts
    raw = RawClient(server)
    assert raw.send(b"x") == errno.EBADMSG
    assert raw.call(UVERBS, bytes(5000)) == errno.EBADMSG
    assert raw.call(OPEN_DEVICE, fds=[0, 1, 2, 0, 1]) == errno.EBADMSG
    assert raw.call(OPEN_DEVICE, version=99) == errno.EPROTO
    assert raw.call(UVERBS) == errno.EINVAL
    assert raw.call(OPEN_DEVICE) == errno.EINVAL
    assert raw.open_device(number=7) == errno.ENODEV
    assert b"there is no such device" in raw.response
    assert raw.open_device(path="/dev/zero") == errno.EINVAL
    assert server.report("status")["bad_requests"] == 8

    assert raw.open_device() == 0
    assert raw.uverbs(200) == errno.EOPNOTSUPP
    assert raw.uverbs(9, bytes(8)) == errno.EINVAL, "a truncated REG_MR"
    assert raw.uverbs(3, bytes(8), words=9) == errno.EINVAL, "a length that is wrong"
    assert raw.uverbs(4, struct.pack("I", 5)) == errno.ENOENT, "a PD that does not exist"
    assert server.counters()["refused_commands"] == 4

    channel = RawClient(server)
    assert channel.call(OPEN_CM) == 0
    assert (channel.ucma(99, b""), channel.destroy_id(12345)) == (errno.EINVAL, errno.ENOENT)
    assert server.report("status")["bad_requests"] == 10
    assert "iters in" in run_tool(server, client, "ibv_rc_pingpong -g 1 -n 10")


def test_the_id_of_an_unread_request_cannot_be_used(own_hosts):
    client, server = own_hosts
    raw = RawClient(server)
    listener = raw.listen(7174)
    asking = client.start_rdma("rping", "-c", "-a", server.ipv4)
    asking.until(lambda: server.resources()["cm_ids"] == 2, "the request")
    assert raw.destroy_id(listener + 1) == errno.ENOENT
    assert raw.destroy_id(listener) == 0
    assert "REJECTED" in asking.finish(None)


def test_random_commands_harm_nobody(own_hosts):
    client, server = own_hosts
    rng = random.Random(1)

    def body():
        """Returns mostly small numbers, which are plausible as handles, states and sizes."""
        words = rng.choices([0, 1, 2, 3, rng.getrandbits(32)], [10, 5, 2, 1, 1], k=80)
        return struct.pack("80I", *words)

    device, channel = RawClient(server), RawClient(server)
    assert device.open_device() == 0 and channel.call(OPEN_CM) == 0
    results = set()
    for _ in range(5000):
        results.add(device.uverbs(rng.randrange(41), body()))
        results.add(channel.call(UCMA, struct.pack("IHH", rng.randrange(23), 320, 0) + body()))
        if rng.random() < 0.01:
            channel.call(UCMA, struct.pack("IHHQQH6x", 0, 24, 4, 1, 0, 0x106))
    assert results >= {0, errno.EINVAL, errno.EOPNOTSUPP}
    assert "iters in" in run_tool(server, client, "ibv_rc_pingpong -g 1 -n 10")
    for raw in (device, channel):
        raw.socket.close()
    wait_for(lambda: not server.resources(), "their objects to go")
    server.stop_daemon()
