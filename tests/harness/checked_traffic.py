"""Connections whose two ends check every byte: see programs/checked_traffic.cc."""

import contextlib
import itertools

from tests.harness import gtest

TRANSPORTS = ["roce", "iwarp"]
CONNECTION_LOST = 3
ENDLESS = 1 << 60

_ports = itertools.cycle(range(10000, 30000))


def start_end(host, transport, *words):
    return host.start_rdma(gtest.program("checked-traffic"), *words,
                           env={"VERBSD_DEVICES": f"{transport}_{host.netdev}"})


class Connection:
    """Starts both ends. With no `rounds`, the caller sends WRITEs and READs until it fails."""

    def __init__(self, client, server, transport, rounds=None, address=None):
        where = address or server.ipv4, next(_ports)
        self.server = start_end(server, transport, "serve", *where)
        self.server.until_it_says("listening")
        words = ["call", *where, rounds] if rounds else ["flood", *where]
        self.caller = start_end(client, transport, *words)

    def under_way(self):
        self.caller.until_it_says("under way")
        return self

    def finish(self):
        for end in (self.caller, self.server):
            end.finish()

    def kill(self):
        for end in (self.caller, self.server):
            end.popen.kill()
            end.finish(None)


@contextlib.contextmanager
def bystanders(client, server, address=None):
    """Runs a connection on each transport throughout the block. Both must finish with no error."""
    connections = [Connection(client, server, transport, ENDLESS, address).under_way()
                   for transport in TRANSPORTS]
    try:
        yield
    finally:
        for connection in connections:
            connection.caller.popen.terminate()
    for connection in connections:
        connection.finish()
