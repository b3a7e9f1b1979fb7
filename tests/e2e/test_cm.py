"""The RDMA CM among its neighbours: TCP's ports, other MTUs, containers and the other transport."""

import errno
import struct
import sys

import pytest

from tests.harness import gtest
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import Host, run_pair, start_server, until_released
from tests.harness.raw_client import OPEN_CM, RawClient

# Takes steps on port 7174, prints the errno of each, and stays. A step is rdma=ADDRESS, which
# listens with the RDMA CM, bind=ADDRESS, which opens a TCP socket, or listen.
STEPS = """
import ctypes, signal, socket, sys
cm = ctypes.CDLL("librdmacm.so.1", use_errno=True)
ids, sockets, errors = [], [], []
for step, _, address in (word.partition("=") for word in sys.argv[1:]):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        if step == "rdma":
            raw = family.to_bytes(2, sys.byteorder) + (7174).to_bytes(2, "big")
            raw += bytes(4 * (":" in address)) + socket.inet_pton(family, address) + bytes(8)
            ids.append(ctypes.c_void_p())
            if (cm.rdma_create_id(None, ctypes.byref(ids[-1]), None, 0x106)
                    or cm.rdma_bind_addr(ids[-1], raw) or cm.rdma_listen(ids[-1], 1)):
                raise OSError(ctypes.get_errno(), step)
        elif step == "bind":
            sockets.append(socket.socket(family))
            sockets[-1].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sockets[-1].bind((address, 7174))
        else:
            sockets[-1].listen()
        errors.append(0)
    except OSError as error:
        errors.append(error.errno)
print(*errors, "done", flush=True)
signal.pause()
"""


@pytest.fixture(scope="module")
def pair(shared_lab):
    """A client and a server."""
    ends = shared_lab.cabled_hosts()
    for end in ends:
        end.start_daemon()
    return ends


@pytest.fixture
def take_steps(pair):
    """Returns a function that returns the errno of each step. The programs end with the test."""
    programs = []

    def take(host, steps):
        programs.append(host.start_rdma(sys.executable, "-c", STEPS, *steps.split()))
        programs[-1].until_it_says("done")
        return [int(word) for word in programs[-1].output.split()[:-1]]

    yield take
    for program in programs:
        program.stop()
    until_released(*pair)


def tcp_listeners(host):
    """Returns the names of the processes that listen on TCP port 7174."""
    return [line.split('"')[1] for line in host.run("ss", "-Hltnp", "sport = 7174").splitlines()]


def is_heard(client, server):
    """Whether a request of rping reaches the server's listener, which never answers."""
    device = client.device if getattr(client, "is_iwarp", False) else "roce_wire1"
    device = device.replace("wire1", "wire2")
    before = server.counters(device)["cm_requests"]
    calling = client.start_rdma("rping", "-c", "-a", server.ipv4, "-C1")
    calling.until(lambda: server.counters(device)["cm_requests"] > before or not calling.running,
                  "its request had arrived")
    calling.stop()
    return server.counters(device)["cm_requests"] > before


@pytest.mark.parametrize("steps", [
    "rdma=0.0.0.0 bind=0.0.0.0 listen", "rdma=:: bind=192.0.2.2 listen",
    "rdma=0.0.0.0 bind=:: listen", "bind=0.0.0.0 rdma=0.0.0.0 listen"])
def test_a_programs_own_socket_wins_the_port_of_its_wildcard_listener(pair, take_steps, steps):
    client, server = pair
    assert take_steps(server, steps) == [0, 0, 0]
    assert tcp_listeners(server) == ["python3"]
    assert is_heard(client, server)
    assert "serves RoCE alone: its own socket wants TCP port 7174" in server.daemon.output


def test_no_other_program_takes_a_listeners_port(pair, take_steps):
    client, server = pair
    assert take_steps(server, "rdma=0.0.0.0") == [0]
    # This one has a channel too, since it tries to listen.
    assert take_steps(server, "rdma=0.0.0.0 bind=0.0.0.0") == [errno.EADDRNOTAVAIL,
                                                               errno.EADDRINUSE]
    assert is_heard(OnIwarp(client), server)


def test_a_listener_takes_its_port_back_if_the_socket_fails_anyway(pair, take_steps):
    client, server = pair
    steps = "bind=fd00::2 listen rdma=0.0.0.0 bind=::"
    assert take_steps(server, steps) == [0, 0, 0, errno.EADDRINUSE]
    assert "rdma_listen serves iWARP again" in server.daemon.output
    assert is_heard(OnIwarp(client), server)


def test_a_listener_that_has_only_iwarp_keeps_its_port(pair, take_steps):
    server = pair[1]
    assert take_steps(OnIwarp(server), "rdma=0.0.0.0 bind=0.0.0.0") == [0, errno.EADDRINUSE]
    assert tcp_listeners(server) == ["verbsd"]
    assert "give one of the two another port" in server.daemon.output


def test_an_ipv6_wildcard_follows_bindv6only(pair, take_steps):
    server = pair[1]
    set_only = "echo {} >/proc/sys/net/ipv6/bindv6only".format
    server.run("sh", "-c", set_only(1))
    try:
        assert take_steps(server, "rdma=:: rdma=0.0.0.0") == [0, 0]
    finally:
        server.run("sh", "-c", set_only(0))


def test_both_logs_explain_an_iwarp_client_of_a_server_that_binds_an_address(pair, take_steps):
    client, server = pair
    assert take_steps(server, f"rdma={server.ipv4}") == [0]
    assert not is_heard(OnIwarp(client), server)
    assert "`verbsctl run --device iwarp_wire2`" in server.daemon.output
    assert "a verbsd server that binds an address" in client.daemon.output


def test_an_address_that_no_device_has_gets_linuxs_errno_and_a_remedy(shared_lab, pair, take_steps):
    host, container = pair[1], Host(shared_lab)
    host.add_veth("docker0", container, "eth0")
    host.ip("addr add 172.17.0.1/16 dev docker0")
    container.configure("eth0", 2, subnet="172.17.0")
    container.runtime_dir = host.runtime_dir
    for where, address, error, remedy in [
            (container, "172.17.0.2", errno.ENODEV, "run verbsd in the container"),
            (host, "172.17.0.1", errno.ENODEV, "is on docker0: serve that interface"),
            (host, "172.17.0.3", errno.EADDRNOTAVAIL, "no interface has that address")]:
        assert take_steps(where, f"rdma={address}") == [error]
        last_line = host.daemon.output.splitlines()[-1]
        assert f"rdma_bind_addr to {address}" in last_line and remedy in last_line


def test_commands_that_need_infiniband_fail_as_on_roce_in_linux(pair):
    get_option, query, resolve_ib_service = 13, 19, 23
    with RawClient(pair[0]) as raw:
        assert raw.call(OPEN_CM) == 0
        cm_id = raw.new_id()
        service = struct.pack("I84x", cm_id)
        assert raw.ucma(resolve_ib_service, service) == errno.EINVAL
        assert raw.bind(cm_id, 0, pair[0].ipv4) == 0
        assert raw.ucma(resolve_ib_service, service) == errno.EOPNOTSUPP
        assert [raw.ucma(query, struct.pack("8xII", cm_id, option)) for option in range(5)] \
            == [0, 0, 0, errno.ENODATA, errno.ENOSYS]
        assert raw.ucma(get_option, service) == errno.ENOSYS


def test_a_request_with_a_larger_mtu_is_counted_and_explained(lab):
    client, server = lab.cabled_hosts()
    client.ip("link set wire1 mtu 9000")
    for end in (client, server):
        end.start_daemon()
    rping = f"rping -a {server.ipv4} -C1 -V -S 9000"
    run_pair(server, client, f"{rping} -s", f"{rping} -c")
    assert server.counters()["cm_mtu_rejects"] == 1
    assert (f"from {client.ipv4} to port 7174: it asks for a path MTU of 4096, and the port's is "
            "1024") in server.daemon.output


def test_a_capped_mtu_is_not_rejected(lab):
    client, server = lab.cabled_hosts()
    client.ip("link set wire1 mtu 9000")
    client.start_daemon("--roce-max-mtu=1500")
    server.start_daemon()
    assert client.device()["mtu"] == 1024
    rping = f"rping -a {server.ipv4} -C1 -V -S 9000"
    run_pair(server, client, f"{rping} -s", f"{rping} -c")
    assert server.counters()["cm_mtu_rejects"] == 0


@pytest.mark.parametrize("mtu, explained", [(4180, True), (4192, False)])
def test_a_rejection_at_an_mtu_that_linux_halves_is_explained(lab, mtu, explained):
    client, server = lab.cabled_hosts()
    for end in (client, server):
        end.ip(f"link set {end.netdev} mtu {mtu}")
        end.start_daemon()
    start_server(server, gtest.program("cm-peer"), "serve", server.ipv4)
    client.start_rdma(gtest.program("cm-peer"), "reject", server.ipv4).finish()
    for end in (client, server):
        assert "[rejected]" in end.daemon.output
    assert ("give both interfaces an MTU of 4192" in client.daemon.output) == explained


def test_a_ucx_server_with_no_options_listens_and_serves(pair):
    client, server = pair
    serving = start_server(server, "io_demo", "-d", "4096")
    serving.until(lambda: "io_demo" in server.run("ss", "-Hltnp"), "listening on TCP")
    before = server.counters()["rcvd_bytes"]
    client.start_rdma("io_demo", "-d", "4096", "-i", "100", "-o", "write", server.ipv4).finish()
    serving.stop()
    serving.assert_never_prints("ERROR")
    assert server.counters()["rcvd_bytes"] > before + 100 * 4096
