"""What one client can do to another's objects. api/isolation_test.cc covers keys and QPs, and
test_verbsctl.py covers what each user may see."""

import errno
import struct

import pytest

from tests.harness.capture import inject
from tests.harness.checked_traffic import ENDLESS, TRANSPORTS, Connection, bystanders
from tests.harness.lab import wait_for
from tests.harness.raw_client import GET_EVENT, MIGRATE_ID, OPEN_CM, RESOLVE_ROUTE, RawClient
from tests.harness.roce_packets import frame

STRANGER = 65533
# Each uverbs command's code, and the offset of the handle in its body.
BY_HANDLE = {"dealloc_pd": (4, 0), "dereg_mr": (13, 0), "destroy_cq": (20, 8),
             "query_qp": (25, 8), "destroy_qp": (27, 8)}
# Each ucma command's code, and the offset of the RDMA CM id in its body.
BY_ID = {"destroy": (1, 8), "query_route": (5, 8), "listen": (7, 0), "reject": (9, 0),
         "disconnect": (10, 0), "init_qp_attr": (11, 8)}


def body_with(number, offset):
    return (bytes(offset) + struct.pack("I", number)).ljust(320, b"\0")


@pytest.mark.parametrize("uid", [0, STRANGER])
def test_another_clients_handles_are_invalid(pair, uid):
    with bystanders(*pair):
        for device in range(len(TRANSPORTS)):
            with RawClient(pair[1], uid) as raw:
                assert raw.open_device(device) == 0
                assert {raw.uverbs(code, body_with(handle, offset)) for handle in range(4)
                        for code, offset in BY_HANDLE.values()} == {errno.ENOENT}


@pytest.mark.parametrize("uid", [0, STRANGER])
def test_another_clients_cm_ids_and_events_are_inaccessible(pair, uid):
    with bystanders(*pair), RawClient(pair[1], uid) as raw:
        assert raw.call(OPEN_CM) == 0
        # Ids are sequential, so those of the bystanders come just before this one.
        own = raw.new_id()
        for other in range(max(own - 8, 0), own):
            assert {raw.ucma(code, body_with(other, offset))
                    for code, offset in BY_ID.values()} == {errno.ENOENT}
            for token in (0, 1, own):
                assert raw.ucma(MIGRATE_ID, body_with(other, 8), token) == errno.ENOENT
        assert raw.ucma(GET_EVENT, bytes(16)) == errno.EAGAIN


def test_a_bound_port_is_exclusive_and_privileged_ports_need_root(pair):
    host = pair[1]
    with RawClient(host) as root, RawClient(host, STRANGER) as other:
        root.listen(7000)
        assert other.call(OPEN_CM) == 0
        assert other.bind(other.new_id(), 7000) == errno.EADDRNOTAVAIL
        assert other.bind(other.new_id(), 1023) == errno.EACCES
        assert other.bind(other.new_id(), 1024) == 0
        assert root.bind(root.new_id(), 1023) == 0


def test_a_packet_from_a_third_host_is_dropped_though_it_names_the_qp(pair):
    client, server = pair
    connection = Connection(client, server, "roce", ENDLESS).under_way()
    [qp] = [qp for qp in server.report("res")["qp"] if qp["pid"] == connection.server.pid]
    before = server.counters()["drop_wrong_peer"]
    inject(client, client.netdev,
           frame(client, server, ip={"src": "192.0.2.77"}, dqpn=qp["lqpn"], payload=bytes(16)))
    wait_for(lambda: server.counters()["drop_wrong_peer"] == before + 1, "the counter")
    connection.caller.popen.terminate()
    connection.finish()


def test_a_connection_request_cannot_name_another_clients_qp(pair):
    """The peer would treat that QP's connection as stale, and end it."""
    client, server = pair
    with bystanders(*pair), RawClient(client, STRANGER) as raw:
        [qp] = [qp for qp in client.report("res")["qp"] if qp["device"].startswith("roce")]
        assert raw.call(OPEN_CM, f"roce_{client.netdev}".encode()) == 0
        cm_id = raw.new_id()
        assert raw.resolve(cm_id, server.ipv4) == 0
        wait_for(lambda: raw.ucma(RESOLVE_ROUTE, struct.pack("II", cm_id, 1000)) == 0, "a route")
        assert raw.connect(cm_id, qp["lqpn"]) == errno.EINVAL
        assert raw.connect(cm_id, 0) == 0


def test_a_packet_from_the_wire_cannot_pose_as_another_of_the_hosts_devices(lab):
    """This needs a raw link: on the socket link, the kernel would drop the packet first."""
    client, server = lab.cabled_hosts(links=(None, "af_packet"))
    server.start_daemon("--netdev", "lo")
    server.ip("addr add 198.51.100.1/32 dev lo")
    wait_for(lambda: "198.51.100.1" in str(server.report("status")["devices"]), "the address")
    inject(client, client.netdev, frame(client, server, ip={"src": "198.51.100.1"}))
    wait_for(lambda: server.counters()["drop_wrong_peer"] == 1, "the counter")
