"""A program outlives its daemon or its device, and serves again when they are back."""

import signal

import pytest

from tests.harness.checked_traffic import TRANSPORTS
from tests.harness.lab import BUILD, start_server, wait_for


def rdma_client(client, server, transport):
    output = client.start_rdma("rdma_client", "-s", server.ipv4,
                               env={"VERBSD_DEVICES": f"{transport}_{client.netdev}"}).finish()
    assert "end 0" in output


def kill_and_start(host, _):
    host.daemon.kill()
    host.start_daemon()


def stop_and_start(host, _):
    host.stop_daemon()
    host.start_daemon()


def delete_and_add(host, device):
    driver = "rxe" if device.startswith("roce") else "siw"
    host.start_rdma("rdma", "link", "delete", device).finish()
    host.start_rdma("rdma", "link", "add", device, "type", driver, "netdev", host.netdev).finish()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_bound_listener_gets_both_events_and_its_process_serves_again(own_hosts, transport):
    client, server = own_hosts
    device = f"{transport}_{server.netdev}"
    survivor = start_server(server, BUILD / "tests/survivor", server.ipv4,
                            env={"VERBSD_DEVICES": device})
    for losses, interrupt in enumerate([kill_and_start, stop_and_start, delete_and_add], 1):
        interrupt(server, device)
        survivor.until(lambda: survivor.output.count("listening") > losses, "listening again")
        assert survivor.output.count("DEVICE_REMOVAL\nlocal catastrophic error\n") == losses
        rdma_client(client, server, transport)
        survivor.until(lambda: survivor.output.count("DISCONNECTED") == losses, "disconnecting")
        assert server.counters(device)["rdma_recvs"] == 1


@pytest.mark.parametrize("address", ["0.0.0.0", "::"])
def test_a_wildcard_listener_goes_on_with_no_event(own_hosts, address):
    client, server = own_hosts
    survivor = start_server(server, BUILD / "tests/survivor", address)
    for served, transport in enumerate(TRANSPORTS, 1):
        kill_and_start(server, None)
        wait_for(lambda: server.resources().get("cm_listeners"), "the listener")
        rdma_client(client, server, transport)
        survivor.until(lambda: survivor.output.count("DISCONNECTED") == served, "disconnecting")
    assert survivor.output.count("listening") == 1 and "DEVICE_REMOVAL" not in survivor.output


def test_a_thread_that_sleeps_in_rdma_get_cm_event_joins_the_next_daemon(own_hosts):
    client, server = own_hosts
    rping = start_server(server, "rping", "-s", "-a", "0.0.0.0", "-C", "3", "-V")
    kill_and_start(server, None)
    wait_for(lambda: server.resources().get("cm_listeners"), "the listener")
    client.start_rdma("rping", "-c", "-a", server.ipv4, "-C", "3", "-V").finish()
    rping.finish()


def test_a_listener_whose_port_is_taken_meanwhile_counts_as_removed(own_hosts):
    _, server = own_hosts
    rping = start_server(server, "rping", "-s", "-a", "0.0.0.0")
    rping.popen.send_signal(signal.SIGSTOP)
    kill_and_start(server, None)
    start_server(server, "rping", "-s", "-a", "0.0.0.0")
    rping.popen.send_signal(signal.SIGCONT)
    rping.until_it_says("device removal")
