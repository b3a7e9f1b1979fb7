"""Devices can be removed and added again, and the others keep their ids and their traffic."""

import errno
import re
import signal
import struct

import pytest

from tests.harness.daemon_tools import start_capture
from tests.harness.lab import run_pair, start_pair, start_server, wait_for
from tests.harness.raw_client import LISTEN, OPEN_CM, RawClient

ENDLESS_RPING = "rping -{} -a {} -p {} -v"


@pytest.fixture(params=["socket", "dpdk"])
def hosts(request, lab):
    """The first host's daemon also serves lo."""
    a, b = lab.cabled_hosts(links=(request.param, "socket"))
    a.link = None  # It would apply to lo too. A port implies the dpdk link.
    a.start_daemon("--netdev", "lo", "--workers", "2")
    a.until_port_is("up")
    b.start_daemon()
    return a, b


def leave_out(host, *names):
    present = ids(host)
    for netdev in (host.netdev, "lo"):
        for transport, driver in (("roce", "rxe"), ("iwarp", "siw")):
            name = f"{transport}_{netdev}"
            if (name in names) == (name in present):
                words = (f"delete {name}" if name in names
                         else f"add {name} type {driver} netdev {netdev}")
                host.start_rdma("rdma", "link", *words.split()).finish()


def ids(host):
    return {name: device["number"] for name, device in host.report("status")["devices"].items()}


def listed(host):
    return re.findall(r"^ +((?:roce|iwarp)_\w+)", host.start_rdma("ibv_devices").finish(), re.M)


def start_rping(server, client, device, port):
    """Returns both ends of an endless rping on one of the server's devices."""
    transport = device.split("_")[0]
    return start_pair(server, client,
                      f"env VERBSD_DEVICES={device} " + ENDLESS_RPING.format("s", "0.0.0.0", port),
                      f"env VERBSD_DEVICES={transport}_{client.netdev} "
                      + ENDLESS_RPING.format("c", server.ipv4, port),
                      lambda: any(str(port) in row["src_addr"] and row["state"] == "LISTEN"
                                  for row in server.report("res")["cm_id"]))


def test_ids_are_stable_and_are_not_reused(hosts):
    a, b = hosts
    assert ids(a) == {"roce_wire1": 0, "iwarp_wire1": 1, "roce_lo": 2, "iwarp_lo": 3}
    leave_out(a, "roce_wire1", "iwarp_wire1", "roce_lo")
    assert ids(a) == {"iwarp_lo": 3}
    assert listed(a) == ["iwarp_lo"]
    assert len(list((a.runtime_dir / "sys/devices/virtual").glob("*/[!.]*"))) == 3

    leave_out(a)
    assert ids(a) == {"iwarp_lo": 3, "roce_wire1": 4, "iwarp_wire1": 5, "roce_lo": 6}
    assert listed(a) == ["iwarp_lo", "roce_wire1", "iwarp_wire1", "roce_lo"]
    a.until_port_is("up")
    for transport in ("roce", "iwarp"):
        run_pair(a, b, f"env VERBSD_DEVICES={transport}_wire1 rping -s -a {a.ipv4} -C 20 -V",
                 f"env VERBSD_DEVICES={transport}_wire2 rping -c -a {a.ipv4} -C 20 -V")


@pytest.mark.parametrize("gone, kept", [("roce", "iwarp"), ("iwarp", "roce")])
def test_only_the_removed_devices_clients_are_cut_off(hosts, gone, kept):
    a, b = hosts
    doomed, doomed_peer = start_rping(a, b, f"{gone}_wire1", 7001)
    spared, spared_peer = start_rping(a, b, f"{kept}_wire1", 7002)
    for client in (doomed_peer, spared_peer):
        client.until_it_says("ping data")

    leave_out(a, f"{gone}_wire1")
    # rping may exit on its QP's error before its other thread has read the CM's event.
    doomed.until(lambda: re.search("device removal|rping server failed", doomed.output), "failing")
    doomed_peer.until_it_says("DISCONNECT EVENT")
    pings = spared_peer.output.count("ping data")
    spared_peer.until(lambda: spared_peer.output.count("ping data") > pings + 10, "more pings")
    assert spared.running

    for program in (doomed, doomed_peer, spared, spared_peer):
        program.stop()
    wait_for(lambda: not a.resources(), "the daemon to release what was left")


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_a_wildcard_listener_outlives_a_device_with_an_unread_request(hosts, transport):
    a, b = hosts
    server = start_server(a, "rping", "-s", "-a", "0.0.0.0", "-C", "3")
    server.popen.send_signal(signal.SIGSTOP)
    client = b.start_rdma("env", f"VERBSD_DEVICES={transport}_wire2", "rping", "-c", "-a", a.ipv4)
    wait_for(lambda: a.resources()["cm_ids"] == 2, "the request")

    leave_out(a, f"{transport}_wire1")
    client.until_it_says("REJECTED")
    assert a.resources()["cm_ids"] == a.resources()["cm_listeners"] == 1
    server.popen.send_signal(signal.SIGCONT)
    a.start_rdma("rping", "-c", "-a", "127.0.0.1", "-C", "3").finish()
    server.finish()


def test_debug_and_top_name_the_devices_that_remain(hosts):
    a, b = hosts
    top = a.start(a.lab.verbsctl, "top", "--json", "--interval", "0.05")
    top.until_it_says("roce_wire1")
    leave_out(a, "roce_wire1")
    top.until_it_says('{"devices":[{"device":"iwarp_wire1"')

    trace = start_capture(a, "debug")
    programs = start_rping(a, b, "iwarp_wire1", 7001)
    trace.until_it_says("completion")
    for program in (*programs, trace, top):
        program.stop()
    assert set(re.findall(r" (\w+) pid \d+ QP ", trace.output)) == {"iwarp_wire1"}


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_an_id_that_is_bound_to_a_removed_device_gets_the_event(hosts, transport):
    a, _ = hosts
    server = start_server(a, "env", f"VERBSD_DEVICES={transport}_wire1",
                          "rping", "-s", "-a", a.ipv4)
    with RawClient(a) as raw:
        assert raw.call(OPEN_CM, f"{transport}_wire1".encode()) == 0
        bound = raw.new_id()
        assert raw.bind(bound, 7000, a.ipv4) == 0
        leave_out(a, f"{transport}_wire1")
        assert raw.ucma(LISTEN, struct.pack("II", bound, 1)) == errno.ENXIO
        assert raw.destroy_id(bound) == 0
    server.until_it_says("device removal")
    server.stop()
