"""A client of the daemon's control socket that bypasses the shim, so it can send any request."""

import errno
import os
import socket
import struct

OPEN_DEVICE, OPEN_CM, REPORT, UVERBS, UCMA = 1, 2, 4, 5, 6
CREATE_ID, DESTROY_ID, BIND_IP, RESOLVE_IP, RESOLVE_ROUTE = range(5)
CONNECT, LISTEN, GET_EVENT, MIGRATE_ID = 6, 7, 12, 18
PS_TCP = 0x106
ABI_VERSION, REPLY_SIZE = 7, 112


def request(call, body=b"", argument=0, version=ABI_VERSION):
    return struct.pack("IIQ16x", version, call, argument) + body


class RawClient:
    """Each call returns an errno, and leaves the rest of its reply in `response` and `token`."""

    def __init__(self, host, uid=0):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(30)
        self.response, self.token = b"", 0
        os.seteuid(uid)
        try:
            self.socket.connect(str(host.runtime_dir / "control.sock"))
        finally:
            os.seteuid(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, message, fds=()):
        socket.send_fds(self.socket, [message], fds)
        reply = self.socket.recv(4096)
        self.response = reply[REPLY_SIZE:]
        if not reply:
            return errno.ECONNRESET
        _, error, self.token = struct.unpack_from("Ii8xQ", reply)
        return error

    def call(self, call, body=b"", argument=0, fds=(), version=ABI_VERSION):
        return self.send(request(call, body, argument, version), fds)

    def open_device(self, number=0, path="/proc/self/mem"):
        with open(path, "r+b") as memory:
            return self.call(OPEN_DEVICE, argument=number, fds=[memory.fileno()])

    def uverbs(self, code, body=b"", words=None, fds=()):
        header = struct.pack("IHH", code, words or 2 + len(body) // 4, 0)
        return self.call(UVERBS, header + body, fds=fds)

    def ucma(self, code, body, argument=0):
        return self.call(UCMA, struct.pack("IHH", code, len(body), 0) + body, argument)

    def new_id(self):
        assert self.ucma(CREATE_ID, struct.pack("QQH6x", 1, 0, PS_TCP)) == 0
        return struct.unpack("I", self.response)[0]

    def bind(self, cm_id, port, ipv4="0.0.0.0"):
        at = struct.pack("H", socket.AF_INET) + struct.pack(">H4s20x", port, socket.inet_aton(ipv4))
        return self.ucma(BIND_IP, bytes(8) + at + struct.pack("I", cm_id))

    def resolve(self, cm_id, ipv4):
        to = struct.pack("H", socket.AF_INET) + struct.pack(">H4s20x", 7000, socket.inet_aton(ipv4))
        return self.ucma(RESOLVE_IP, bytes(28) + to + struct.pack("II", cm_id, 2000))

    def connect(self, cm_id, qp):
        return self.ucma(CONNECT, struct.pack("I267xBI4x", qp, 1, cm_id))

    def listen(self, port, backlog=1):
        """Opens a channel, and returns the id of a listener on it."""
        assert self.call(OPEN_CM) == 0
        listener = self.new_id()
        assert self.bind(listener, port) == 0
        assert self.ucma(LISTEN, struct.pack("II", listener, backlog)) == 0
        return listener

    def destroy_id(self, cm_id):
        return self.ucma(DESTROY_ID, struct.pack("QI4x", 0, cm_id))
