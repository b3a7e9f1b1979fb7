"""Limits for each user and overall."""

import contextlib
import errno
import json
import os
import re
import resource
import socket
import struct
import sys
from pathlib import Path

import pytest

from tests.harness import gtest
from tests.harness.checked_traffic import Connection
from tests.harness.daemon_tools import (STRANGER, loopback_host, start_as, start_capture,
                                        start_script, verbsctl)
from tests.harness.lab import MIB, NOBODY, Host, run_tool, serve, start_server, wait_for
from tests.harness.raw_client import (MIGRATE_ID, OPEN_CM, OPEN_DEVICE, REPORT, UVERBS, RawClient,
                                      request)

COUNTED = "contexts pds ahs mrs mws channels cqs srqs qps cm_ids".split()


def limited(scope, **limits):
    return [f"--set=limits.{scope}.{name}={most}" for name, most in limits.items()]


def exhaust(host, user, *kinds):
    program = start_script(host, "exhaust_resources.py", *kinds, user=user)
    program.until_it_says("}")
    return program, json.loads(program.output.splitlines()[-1])


def limit_column(host, name):
    return {kind: row[name] for kind, row in host.report("status")["limits"].items() if row[name]}


def test_each_resource_stops_at_its_limit_and_is_released_on_exit(lab):
    host = loopback_host(lab, *limited("per_user", **dict.fromkeys(COUNTED, 5), ring_memory="9MiB"))
    program, results = exhaust(host, NOBODY, *COUNTED, "ring_memory")
    # Each ring_memory CQ takes 4 MiB.
    assert results == dict.fromkeys(COUNTED, [5, errno.ENOMEM]) | {"ring_memory": [2, errno.ENOMEM]}
    assert "(limits.per_user.contexts is 5)" in program.output
    assert limit_column(host, "refused") == dict.fromkeys(results, 1)
    assert "uid 65534 was refused: limits.per_user.qps is 5" in host.daemon.output
    assert "1 requests for qps were refused" in verbsctl(host, "doctor")
    program.popen.kill()
    wait_for(lambda: not limit_column(host, "used"), "everything to be given back")


def test_a_completion_channel_counts_for_as_long_as_a_cq_uses_it(lab):
    host = loopback_host(lab, *limited("per_user", channels=3))
    create_comp_channel, create_cq = 17, 18
    with RawClient(host) as raw:
        assert raw.open_device() == 0
        for _ in range(3):
            raw.socket.send(request(UVERBS, struct.pack("IHH8x", create_comp_channel, 4, 0)))
            [channel] = socket.recv_fds(raw.socket, 4096, 1)[1]
            cq = struct.pack("IHH16xIIi4x", create_cq, 10, 0, 1, 0, channel)
            assert raw.call(UVERBS, cq, os.fstat(channel).st_ino) == 0
            os.close(channel)
        assert limit_column(host, "used")["channels"] == 3
        assert raw.uverbs(create_comp_channel, bytes(8)) == errno.ENOMEM


def test_migration_cannot_overfill_a_channel(lab):
    host = loopback_host(lab)
    with RawClient(host) as full, RawClient(host) as other:
        assert full.call(OPEN_CM) == other.call(OPEN_CM) == 0
        token = other.token
        migration = struct.pack("QI4x", 0, other.new_id())
        ids = [full.new_id() for _ in range(1 << 16)]
        assert full.ucma(MIGRATE_ID, migration, token) == errno.ENOMEM
        assert full.destroy_id(ids[0]) == 0
        assert full.ucma(MIGRATE_ID, migration, token) == 0


def test_one_user_leaves_the_rest_to_another(lab):
    host = loopback_host(lab, *limited("per_user", qps=4), *limited("overall", qps=7))
    assert exhaust(host, NOBODY, "qps")[1]["qps"][0] == 4
    assert exhaust(host, NOBODY, "qps")[1]["qps"][0] == 0
    assert exhaust(host, STRANGER, "qps")[1]["qps"][0] == 3
    assert "uid 65533 was refused: limits.overall.qps is 7" in host.daemon.output


@pytest.mark.parametrize("kind", ["contexts", "channels", "cm_channels"])
def test_by_default_one_user_leaves_descriptors_to_another(lab, kind):
    host = Host(lab)
    host.netdev = "lo"
    host.start_daemon(prefix=["prlimit", "--nofile=256"])
    idle = host.descriptors()
    program, results = exhaust(host, NOBODY, "--most=300", kind)
    assert results[kind][1] == errno.EMFILE
    assert "(limits.per_user.descriptors is 128)" in program.output
    assert 64 < host.descriptors() - idle <= limit_column(host, "used")["descriptors"]
    assert "PORT_ACTIVE" in start_as(host, STRANGER, "ibv_devinfo").finish()
    assert host.report("status")["shortages"] == 0

    resource.prlimit(host.daemon.pid, resource.RLIMIT_NOFILE, (200, 256))
    wait_for(lambda: limit_column(host, "per_user")["descriptors"] == 100, "the limit to follow")


def test_iwarp_connections_count_as_descriptors(lab):
    client, server = lab.cabled_hosts()
    server.start_daemon(*limited("per_user", descriptors=10))
    with RawClient(server, 65534) as raw, contextlib.ExitStack() as sockets:
        raw.listen(7174)
        idle, room = server.descriptors(), 10 - limit_column(server, "used")["descriptors"]
        with client.entered():
            for _ in range(room + 3):
                sockets.enter_context(socket.create_connection((server.ipv4, 7174)))
        wait_for(lambda: limit_column(server, "refused") == {"descriptors": 3}, "three evictions")
        wait_for(lambda: server.descriptors() <= idle + room, "their sockets to close")


def test_by_default_one_user_leaves_the_cgroups_memory_to_another(lab):
    host = Host(lab)
    host.netdev = "lo"
    # `ip netns exec` gives the daemon a mount namespace and a /sys of its own.
    cgroup = f"mount -t tmpfs none /sys/fs/cgroup; echo {64 * MIB} >/sys/fs/cgroup/memory.max"
    host.start_daemon(prefix=["sh", "-ec", cgroup + '; exec "$@"', "sh"])
    shown = host.start_rdma("ibv_devinfo", "-v", "-d", "roce_lo").finish()
    assert re.search(r"max_qp:\s+1014\n", shown)
    _, results = exhaust(host, NOBODY, "--most=9000", "ring_memory", "mrs")
    assert results["ring_memory"] == [1, errno.ENOMEM]
    assert results["mrs"][0] < 8192 and results["mrs"][1] == errno.ENOMEM
    assert limit_column(host, "refused").keys() == {"ring_memory", "object_memory"}
    assert "PORT_ACTIVE" in start_as(host, STRANGER, "ibv_devinfo").finish()


def test_a_private_daemon_may_use_all_that_the_machine_has(user):
    user.start_rdma("true").finish()
    limits = user.report("status")["limits"]
    for name in "descriptors", "object_memory", "ring_memory", "shared_memory":
        assert limits[name]["per_user"] is limits[name]["overall"] is None


@pytest.mark.parametrize("kind", ["rings", "report", "capture"])
def test_a_file_is_charged_to_its_client_and_is_empty_once_that_disconnects(lab, kind):
    host = loopback_host(lab)
    everything = struct.pack("5iI", *[-1] * 5, 0)
    message = {"rings": request(OPEN_DEVICE), "report": request(REPORT),
               "capture": request(REPORT, everything, argument=2)}[kind]
    with RawClient(host, 65534) as raw, Path("/proc/self/mem").open("r+b") as memory:
        socket.send_fds(raw.socket, [message], [memory.fileno()])
        kept = open(socket.recv_fds(raw.socket, 4096, 1)[1][0], "r+b")
        size = os.fstat(kept.fileno()).st_size
        os.pwrite(kept.fileno(), b"x", size - 1)
        assert kind == "rings" or limit_column(host, "used")["object_memory"] > size
    with kept:
        wait_for(lambda: os.fstat(kept.fileno()).st_blocks == 0, "its pages to be freed")


def test_a_user_with_too_many_connections_cannot_keep_the_operator_out(lab):
    host = loopback_host(lab, *limited("overall", clients=2), *limited("per_user", taps=1))
    start_capture(host, "debug", user=NOBODY)
    assert "refused" in verbsctl(host, "debug", user=NOBODY, status=1)
    hold = ("import socket, sys, time; held = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET);"
            "held.connect(sys.argv[1]); time.sleep(100)")
    host.start(*NOBODY, sys.executable, "-c", hold, host.runtime_dir / "control.sock")
    wait_for(lambda: limit_column(host, "used").get("clients") == 2, "the second connection")
    assert "limit on clients" in verbsctl(host, "status", user=STRANGER, status=1)
    assert limit_column(host, "refused") == {"clients": 1, "taps": 1}


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
@pytest.mark.parametrize("limit", [{"half_open": 0}, {"cm_ids": 1}], ids=str)
def test_a_request_past_the_listeners_limit_is_turned_away(lab, transport, limit):
    host = loopback_host(lab, *limited("per_user", **limit))
    device = ["env", f"VERBSD_DEVICES={transport}_lo"]
    server = start_as(host, NOBODY, *device, "rping", "-s", "-a", host.ipv4)
    server.until(host.is_listening, "listening")
    output = start_as(host, STRANGER, *device, "rping", "-c", "-a", host.ipv4).finish(None)
    assert "REJECTED" in output or "CONNECT_ERROR" in output
    assert server.running and limit_column(host, "refused").keys() == limit.keys()


def test_silent_connections_are_bounded_and_make_way_for_a_real_one(lab):
    client, server = lab.cabled_hosts()
    client.start_daemon()
    server.start_daemon(*limited("per_user", half_open=3))
    rping = ["env", "VERBSD_DEVICES=iwarp_wire1,iwarp_wire2", "rping", "-a", server.ipv4, "-C1"]
    serving = start_server(server, *rping, "-s")
    with contextlib.ExitStack() as sockets:
        with client.entered():
            for _ in range(8):
                sockets.enter_context(socket.create_connection((server.ipv4, 7174)))
        wait_for(lambda: limit_column(server, "refused").get("half_open") == 5, "five evictions")
        assert limit_column(server, "used")["half_open"] == 3
        client.start_rdma(*rping, "-c").finish()
    serving.finish()


def test_a_device_advertises_no_more_than_a_user_may_have(lab):
    host = loopback_host(lab, *limited("per_user", qps=7), *limited("overall", cqs=9))
    output = host.start_rdma("ibv_devinfo", "-v", "-d", "roce_lo").finish()
    shown = dict(re.findall(r"(max_\w+):\s+(\d+)", output))
    assert (shown["max_qp"], shown["max_cq"]) == ("7", "9")
    groups = host.report("status")["limits"]["memberships"]["per_user"]
    assert shown["max_mcast_grp"] == shown["max_total_mcast_qp_attach"] == str(groups)


@pytest.mark.parametrize("limit, case", [("object_memory", "Qps"), ("ring_memory", "Cqs")])
def test_what_is_advertised_fits_in_a_users_memory(lab, limit, case):
    host = loopback_host(lab, *limited("per_user", **{limit: MIB}))
    gtest.check(host.start_rdma(*gtest.command("api-tests", f"Advertised.{case}")).finish())


def test_events_that_a_program_writes_count_until_its_id_goes(lab):
    host = loopback_host(lab, *limited("per_user", object_memory=MIB))
    write_cm_event, user_event = 24, 18
    with RawClient(host) as raw:
        assert raw.call(OPEN_CM) == 0
        cm_id = raw.new_id()
        event = struct.pack("4I304x", cm_id, 0, user_event, 0)
        assert {raw.ucma(write_cm_event, event) for _ in range(2048)} == {0, errno.ENOMEM}
        assert raw.destroy_id(cm_id) == 0
        assert "object_memory" not in limit_column(host, "used")


def test_memberships_count_attachments_and_joins(lab):
    host, _ = lab.cabled_hosts()
    for most, shown in enumerate(["failure joining", "MULTICAST_ERROR", "initiating data"]):
        host.start_daemon(*limited("per_user", memberships=most))
        joining = host.start_rdma("mckey", "-s", "-C1", "-m", "239.1.1.1", "-b", host.ipv4)
        assert shown in joining.finish(None)
        assert limit_column(host, "refused") == ({"memberships": 1} if most < 2 else {})
        host.stop_daemon()


@pytest.mark.parametrize("limit", [{"shared_regions": 1}, {"shared_memory": "300KiB"}], ids=str)
def test_regions_past_the_limit_on_sharing_still_work(lab, limit):
    host = loopback_host(lab, *limited("per_user", **limit))
    host.share_pages = True
    Connection(host, host, "roce", 50).finish()
    assert limit_column(host, "refused") == dict.fromkeys(limit, 1)
    assert host.counters()["shared_page_bytes"] > 0


def test_one_users_many_address_handles_do_not_block_another_users_destination(lab):
    client, server = serve(lab.cabled_hosts())
    client.ip(f"route add 10.0.0.0/8 via {server.ipv4}")
    alloc_pd, create_ah = 3, 5
    with RawClient(client, 65533) as raw:
        assert raw.open_device() == 0 and raw.uverbs(alloc_pd, bytes(8)) == 0
        for number in range(17000):
            gid = bytes(10) + b"\xff\xff" + struct.pack(">I", 10 << 24 | number)
            route = gid + struct.pack("IBBBx", 0, 1, 64, 0)
            assert raw.uverbs(create_ah, bytes(24) + route + struct.pack("5xBBx", 1, 1)) == 0
        assert "iters in" in run_tool(server, client, "ibv_rc_pingpong -g 1 -n 10")
