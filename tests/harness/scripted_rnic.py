"""An iWARP peer that sends exactly what a test says. It shares no code with the product."""

import fcntl
import struct
import termios

WRITE, READ, READ_RESPONSE, SEND, SEND_INVALIDATE, TERMINATE = 0, 1, 2, 3, 4, 7
IMMEDIATE, ATOMIC, ATOMIC_RESPONSE = 8, 10, 11
MARKERS, CRC, REJECT, ENHANCED = 0x80, 0x40, 0x20, 0x10
PEER_TO_PEER, RTR_SEND, RTR_WRITE, RTR_READ = 1 << 31, 1 << 30, 1 << 15, 1 << 14
REQUEST, REPLY = b"MPA ID Req Frame", b"MPA ID Rep Frame"


def crc32c(data):
    crc = 0xffffffff
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82f63b78 if crc & 1 else 0)
    return struct.pack("<I", crc ^ 0xffffffff)


def frame(key, data=b"", flags=CRC | ENHANCED, revision=2, word=1 << 16 | 1):
    if flags & ENHANCED:
        data = struct.pack("!I", word) + data
    return key + struct.pack("!BBH", flags, revision, len(data)) + data


def fpdu(ulpdu, marker=b""):
    body = marker + struct.pack("!H", len(ulpdu)) + ulpdu
    body += bytes(-len(body) % 4)
    return body + crc32c(body)


def tagged(opcode, stag, offset, data=b"\xff" * 8, ddp=1):
    return struct.pack("!BBIQ", 0xc0 | ddp, 0x40 | opcode, stag, offset) + data


def untagged(opcode, data=b"", queue=0, msn=1, offset=0, stag=0, ddp=1, rdmap=1):
    return struct.pack("!BBIIII", 0x40 | ddp, rdmap << 6 | opcode, stag, queue, msn, offset) + data


def read(stag, offset, size=8, msn=1):
    return untagged(READ, struct.pack("!IQIIQ", 1, 0, size, stag, offset), queue=1, msn=msn)


def atomic(stag, offset, operand=1, mask=0, msn=1):
    return untagged(ATOMIC, struct.pack("!IIIQQQQQ", 0, msn, stag, offset, operand, mask, 0, 0),
                    queue=1, msn=msn)


class Stream:
    def __init__(self, tcp):
        tcp.settimeout(30)
        self.tcp, self.file = tcp, tcp.makefile("rb")

    def close(self):
        self.file.close()
        self.tcp.close()

    def send(self, *parts):
        self.tcp.sendall(b"".join(parts))

    def read_frame(self):
        """Reads an MPA request or reply, and returns its flags, revision and private data."""
        _, flags, revision, size = struct.unpack("!16sBBH", self.file.read(20))
        return flags, revision, self.file.read(size)

    def read_ulpdu(self):
        head = self.file.read(2)
        size, = struct.unpack("!H", head)
        body = self.file.read(size + -(size + 2) % 4)
        assert self.file.read(4) == crc32c(head + body)
        return body[:size]

    def bytes_waiting(self):
        """Waits for a byte, and returns at least as many as have come and not been read."""
        buffered = len(self.file.peek(1))
        queued = fcntl.ioctl(self.tcp, termios.FIONREAD, bytes(4))
        return buffered + struct.unpack("i", queued)[0]

    def has_ended(self):
        try:
            return self.file.read(1) == b""
        except ConnectionResetError:
            return True


def establish(stream):
    """Accepts an MPA request, as a peer that is neither siw nor Intel's, and reads the RTR."""
    stream.read_frame()
    stream.send(frame(REPLY, word=PEER_TO_PEER | RTR_SEND | RTR_WRITE | 1 << 16 | 1))
    assert stream.read_ulpdu() == tagged(WRITE, 1, 0, b"")
    return stream
