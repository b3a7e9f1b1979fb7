"""What an operator types: iproute2's `rdma`, infiniband-diags, hwloc, and a shell in sysfs."""

import json
import re
import sys

import pytest

from tests.harness.checked_traffic import TRANSPORTS, Connection
from tests.harness.daemon_tools import has_daemon, start_as
from tests.harness.lab import BUILD, NOBODY, run_pair, start_server, wait_for


def rdma(host, words, status=0, **options):
    return host.start_rdma("rdma", *words.split(), **options).finish(status)


def rdma_json(host, words, **options):
    return json.loads(rdma(host, f"-j {words}", **options))


def links(host, **options):
    return [link["ifname"] for link in rdma_json(host, "link", **options)]


def shell(host, script, **options):
    return host.start_rdma("bash", "-ec", script, **options).finish()


def test_rdma_lists_devices_and_links(pair):
    host = pair[0]
    assert rdma(host, "link").split("\n")[:2] == [
        f"link {transport}_wire1/1 state ACTIVE physical_state LINK_UP netdev wire1 "
        for transport in TRANSPORTS]
    roce, iwarp = rdma_json(host, "dev")
    assert (roce["node_type"], iwarp["node_type"]) == ("ca", "rnic")
    guid = re.search(r"node_guid:\s+(\S+)", shell(host, "ibv_devinfo -d roce_wire1"))[1]
    assert roce["node_guid"] == guid
    assert links(host, env={"VERBSD_DEVICES": "iwarp_wire1"}) == ["iwarp_wire1"]
    assert "copy-on-fork on" in rdma(host, "system")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_rdma_shows_resources_and_counters(own_hosts, transport):
    host, device = own_hosts[0], f"{transport}_wire1"
    connection = Connection(*own_hosts, transport).under_way()
    known = host.report("res")
    summary, = rdma_json(host, f"resource show {device}")
    for kind in ("qp", "cq", "mr", "cm_id"):
        assert summary[kind] == len(rdma_json(host, f"resource show {kind}")) == len(known[kind])
    for kind in ("pd", "ctx"):
        assert summary[kind] == len(rdma_json(host, f"resource show {kind}")) > 0
    qp = known["qp"][0]
    assert (f"lqpn {qp['lqpn']} rqpn {qp['rqpn']} type RC state RTS"
            in rdma(host, f"resource show qp link {device}/1 lqpn {qp['lqpn']}"))
    assert (f"state CONNECT ps TCP pid {qp['pid']} comm {qp['comm']} src-addr "
            f"{known['cm_id'][0]['src_addr']} " in rdma(host, "resource show cm_id"))
    assert start_as(host, NOBODY, "rdma", "resource", "show", "qp").finish() == ""

    connection.kill()
    wait_for(lambda: not host.resources(), "the connection to go")
    shown, = rdma_json(host, f"statistic show link {device}/1")
    counters = host.report("counters")[device]["ports"]["1"]
    assert shown["sent_bytes"] == counters["sent_bytes"] > 0
    assert all(name.startswith("terminate_") for name in counters.keys() - shown.keys())


def test_a_listing_that_overflows_the_socket_arrives_whole(pair):
    program = ("import os, pyverbs.device as d, pyverbs.pd as p\n"
               "context = d.Context(name='roce_wire1')\n"
               "pds = [p.PD(context) for _ in range(4000)]\n"
               "os.system('rdma resource show pd | (sleep 0.2; wc -l)'); os._exit(0)")
    assert pair[0].start_rdma(sys.executable, "-c", program).finish() == "4000\n"


@pytest.mark.parametrize("driver, transport", [("rxe", "roce"), ("siw", "iwarp")])
def test_a_link_takes_the_place_of_the_default_devices(own_hosts, driver, transport):
    client, server = own_hosts
    rdma(server, f"link add {driver}0 type {driver} netdev wire2")
    assert links(server) == [f"{driver}0"]
    run_pair(server, client, f"rping -s -a {server.ipv4} -C 3 -V",
             f"env VERBSD_DEVICES={transport}_wire1 rping -c -a {server.ipv4} -C 3 -V")
    assert server.counters(f"{driver}0")["rdma_recvs"] == 6
    rdma(server, f"link delete {driver}0")
    assert links(server) == ["roce_wire2", "iwarp_wire2"]


def test_a_default_device_that_is_added_by_hand_does_not_return_twice(own_hosts):
    host = own_hosts[0]
    for words in ("add siw0 type siw netdev wire1", "add roce_wire1 type rxe netdev wire1",
                  "delete siw0", "delete roce_wire1"):
        rdma(host, f"link {words}")
    assert links(host) == ["iwarp_wire1"]


def test_a_link_goes_with_its_interface(own_hosts):
    host = own_hosts[0]
    host.ip("link add spare0 type veth peer name spare1")
    rdma(host, "link add rxe0 type rxe netdev spare0")
    assert "state DOWN" in rdma(host, "link show rxe0/1")
    host.ip("link del spare0")
    wait_for(lambda: links(host) == ["roce_wire1", "iwarp_wire1"], "the link to go")


def test_a_refusal_says_why_and_changes_nothing(own_hosts):
    host = own_hosts[0]
    rdma(host, "link add rxe0 type rxe netdev lo")
    start_server(host, "rping", "-s", "-a", host.ipv4)
    for words, reason in [("rxe0 type siw netdev lo", "lo already has rxe0"),
                          ("rxe1 type rxe netdev lo", "lo already has rxe0"),
                          ("rxe1 type rxe netdev wire1", "roce_wire1, which a program has open"),
                          ("rxe1 type rxe netdev absent0", "there is no interface absent0"),
                          ("rxe1 type mlx5 netdev lo", "must be rxe or siw"),
                          ("../rxe1 type siw netdev lo", "a name such as rxe0")]:
        assert reason in rdma(host, f"link add {words}", status=1)
    for words in ("add siw0 type siw netdev lo", "delete rxe0"):
        assert "only root" in start_as(host, NOBODY, "rdma", "link", *words.split()).finish(1)
    assert links(host) == ["roce_wire1", "iwarp_wire1", "rxe0"]


def test_a_link_keeps_a_private_daemon_until_it_is_deleted(user):
    """With --name, a daemon that is unused exits at once."""
    user.run(user.lab.verbsctl, "run", "--name", "mine0", "--",
             *"rdma link add rxe0 type rxe netdev spare0".split())
    assert "rxe0" in shell(user, "ibv_devices")
    assert "mine0" in links(user)
    rdma(user, "link delete rxe0")
    wait_for(lambda: not has_daemon(user), "the daemon to exit")


def test_libibverbs_finds_the_same_devices_in_sysfs_as_by_netlink(pair):
    client, server = pair
    without = {"LD_PRELOAD": str(BUILD / "tests/libno-rdma-netlink.so")}
    assert "NETLINK_RDMA" in rdma(client, "link", None, env=without)
    assert shell(client, "ibv_devinfo -v", env=without) == shell(client, "ibv_devinfo -v")
    rping = start_server(server, "rping", "-s", "-a", server.ipv4, "-C", "3", "-V", env=without)
    shell(client, f"rping -c -a {server.ipv4} -C 3 -V", env=without)
    rping.finish()


def test_infiniband_diags_and_hwloc(pair):
    host = pair[0]
    output = shell(host, "ibstat")
    assert "CA 'roce_wire1'" in output and "State: Active" in output and "Rate: 10" in output
    output = shell(host, "ibstatus")
    assert output.count("4: ACTIVE") == 2 and "unknown" not in output
    # hwloc leaves out virtual devices, such as rxe's.
    assert "_wire1" not in shell(host, "lstopo-no-graphics --whole-io")


@pytest.mark.parametrize("script, expected", [
    ("ls -l /sys/class/infiniband/ | cut -sd'>' -f2",
     " ../../devices/virtual/infiniband/roce_wire1"),
    ("cd /sys/class/infiniband && echo *", "roce_wire1"),
    ("readlink -f /sys/class/infiniband/roce_wire1", "/sys/devices/virtual/infiniband/roce_wire1"),
    ("cat /sys/devices/virtual/infiniband/roce_wire1/parent", "wire1"),
    ("find /sys/class/infiniband/*/ -name state", "/sys/class/infiniband/roce_wire1/ports/1/state"),
    ("echo /dev/infiniband/*", "/dev/infiniband/rdma_cm /dev/infiniband/uverbs0"),
    ("ls -l /dev/infiniband/uverbs0 | cut -d' ' -f1,5,6", "crw-rw-rw- 231, 192")])
def test_a_shell_sees_the_files_of_the_visible_device(pair, script, expected):
    assert shell(pair[0], script, env={"VERBSD_DEVICES": "roce_wire1"}) == expected + "\n"


def test_a_port_has_the_speed_of_its_interface(user):
    user.prefix, as_user = [], user.prefix
    user.ip("tuntap add fast0 mode tap")
    user.run("ethtool", "-s", "fast0", "speed", "100000", "duplex", "full", "autoneg", "off")
    user.configure("fast0", 1, subnet="198.51.100")
    user.prefix = as_user
    output = shell(user, "cat /sys/class/infiniband/roce_fast0/ports/1/rate; "
                         "ibv_devinfo -v -d roce_fast0")
    assert "100 Gb/sec (4X EDR)" in output and "4X (2)" in output and "25.0 Gbps" in output
