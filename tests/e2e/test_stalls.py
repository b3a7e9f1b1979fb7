"""One client keeps the daemon waiting, or leaves it much to do, and the others are still served."""

import json
import os
import signal
import socket
import struct

import pytest

from tests.harness import gtest
from tests.harness.checked_traffic import TRANSPORTS
from tests.harness.daemon_tools import loopback_host, start_capture
from tests.harness.lab import Host, preloading, wait_for
from tests.harness.raw_client import REPORT, RawClient, request


@pytest.mark.parametrize("path", ["direct", "packets"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_file_that_does_not_answer_delays_only_its_program(lab, transport, path):
    host = loopback_host(lab, "--workers", "1")
    device = f"{transport}_lo"
    if path == "packets":
        start_capture(host, "capture", device, "--snaplen", "64", "-w", lab.dir / "packets")
    suites = ["Stall"]
    if transport == "roce":
        suites += ["RoceStall", "RoceDirectStall"] if path == "direct" else ["RoceStall"]
    for case in gtest.cases("api-tests"):
        if case.split(".")[0] in suites:
            command = gtest.command("api-tests", case)
            gtest.check(host.start_rdma(*command, env={"VERBSD_DEVICES": device}).finish())
    counters = host.counters(device)
    assert counters["memory_stalls"] > 0
    assert transport == "iwarp" or counters["drop_client_stalled"] > 0
    wait_for(lambda: "contexts" not in host.resources(), "the daemon to release the programs")


def test_a_good_descriptor_that_is_slow_to_examine_is_not_refused(lab):
    host = Host(lab)
    host.netdev, host.share_pages = "lo", True
    host.start_daemon(prefix=preloading("slow-calls"))
    case = "Memory.AChildHasNoWayIntoItsParentButCanOpenTheDeviceItself"
    gtest.check(host.start_rdma(*gtest.command("api-tests", case)).finish())
    wait_for(lambda: not host.resources(), "the daemon to release the program")


def test_others_are_served_while_a_large_client_is_torn_down(lab):
    create_cq, cqs = 18, 5000
    host = loopback_host(lab)
    with RawClient(host) as other, RawClient(host) as large:
        assert large.open_device() == 0
        for _ in range(cqs):
            assert large.uverbs(create_cq, struct.pack("QQIIi4x", 0, 0, 1, 0, -1)) == 0
        # The daemon finds the request right behind the end of the large client's connection.
        host.daemon.popen.send_signal(signal.SIGSTOP)
        os.waitpid(host.daemon.pid, os.WUNTRACED)
        large.socket.close()
        other.socket.send(request(REPORT))
        host.daemon.popen.send_signal(signal.SIGCONT)
        with open(socket.recv_fds(other.socket, 4096, 1)[1][0]) as report:
            assert 0 < json.load(report)["status"]["resources"].get("cqs", 0) < cqs
    wait_for(lambda: not host.resources(), "the daemon to release the rest")
