"""Limits for each user and overall."""

import contextlib
import errno
import json
import os
import re
import socket
import struct
import sys

import pytest

from tests.harness.checked_traffic import Connection
from tests.harness.daemon_tools import (STRANGER, loopback_host, start_as, start_capture,
                                        start_script, verbsctl)
from tests.harness.lab import NOBODY, run_tool, serve, start_server, wait_for
from tests.harness.raw_client import MIGRATE_ID, OPEN_CM, UVERBS, RawClient, request

COUNTED = "contexts pds ahs mrs mws channels cqs srqs qps cm_ids".split()


def limited(scope, **limits):
    return [f"--set=limits.{scope}.{name}={most}" for name, most in limits.items()]


def exhaust(host, user, *kinds):
    program = start_script(host, "exhaust_resources.py", *kinds, user=user)
    program.until_it_says("}")
    return program, json.loads(program.output)


def limit_column(host, name):
    return {kind: row[name] for kind, row in host.report("status")["limits"].items() if row[name]}


def test_each_resource_stops_at_its_limit_and_is_released_on_exit(lab):
    host = loopback_host(lab, *limited("per_user", **dict.fromkeys(COUNTED, 5), ring_memory="9MiB"))
    program, results = exhaust(host, NOBODY, *COUNTED, "ring_memory")
    # Each ring_memory CQ takes 4 MiB. libibverbs reports ENOENT when a device fails to open.
    assert results == dict.fromkeys(COUNTED, [5, errno.ENOMEM]) \
        | {"ring_memory": [2, errno.ENOMEM], "contexts": [5, errno.ENOENT]}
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
