"""Hosts whose programs see only the iWARP device, and a rig for scripted peers."""

import collections
import contextlib
import socket
import struct

from tests.harness import gtest
from tests.harness import scripted_rnic as rnic
from tests.harness.capture import capturing
from tests.harness.lab import wait_for

PORT = 7471
Keys = collections.namedtuple("Keys", "address good no_access other_pd")


class OnIwarp:
    """Wraps a Host so that its programs and counters are those of the iWARP device."""

    is_iwarp = True

    def __init__(self, host, device=None):
        self.host, self.device = host, device or f"iwarp_{host.netdev}"

    def __getattr__(self, name):
        return getattr(self.host, name)

    def start_rdma(self, *command, env=None, **options):
        return self.host.start_rdma(*command, env={"VERBSD_DEVICES": self.device} | (env or {}),
                                    **options)

    def counters(self):
        return self.host.counters(self.device)

    def until_counted(self, name, value):
        wait_for(lambda: self.counters()[name] == value, f"{name} to be {value}")


class Rig:
    """A daemon with cm-peer serving on it, and a host with nothing but TCP."""

    def __init__(self, lab, *options, **how):
        self.outside, inside = lab.cabled_hosts()
        inside.start_daemon("--iwarp-receive-wait-ms", "10", *options, **how)
        self.host = OnIwarp(inside)
        self.server = self.host.start_rdma(gtest.program("cm-peer"), "serve", inside.ipv4)
        self.server.until(inside.is_listening, "listening")
        self.reported = 0

    def dial(self):
        with self.outside.entered():
            return rnic.Stream(socket.create_connection((self.host.ipv4, PORT)))

    def connect(self, private_data=b"", **request):
        stream = self.dial()
        stream.send(rnic.frame(rnic.REQUEST, private_data, **request))
        flags, _, data = stream.read_frame()
        return stream, Keys(*struct.unpack_from("QIII", data, 4 if flags & rnic.ENHANCED else 0))

    def report(self):
        """Returns cm-peer's line of completions and events for the next connection that ends."""
        self.reported += 1
        self.server.until(lambda: self.server.output.count("\n") >= self.reported, "a report")
        return self.server.output.splitlines()[self.reported - 1].removeprefix("ended:").strip()

    @contextlib.contextmanager
    def connecting(self, operation="send"):
        """Yields a cm-peer that connects to the scripted peer, and a function that accepts."""
        with self.outside.entered():
            listener = socket.create_server((self.outside.ipv4, PORT))
        listener.settimeout(30)
        with listener:
            yield (self.host.start_rdma(gtest.program("cm-peer"), operation, self.outside.ipv4),
                   lambda: rnic.Stream(listener.accept()[0]))

    def capturing(self, path):
        return capturing(self.outside, path, self.outside.netdev, "tcp", 9000)
