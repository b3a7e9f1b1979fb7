"""Captures with tcpdump, and reads with tshark."""

import contextlib
import socket
import subprocess

from tests.harness.lab import wait_for

# Payloads and ports are random, so dissectors that guess from either would misread packets.
TSHARK = ["tshark", "-o", "ip.check_checksum:TRUE", "-o", "tcp.try_heuristic_first:TRUE",
          *(f"--disable-protocol={name}" for name in ("rpcordma", "smb_direct", "iser", "smc"))]
# This frame marks the end of a capture. Its EtherType is reserved for local experiments.
LAST_FRAME = (b"\2\0\0\0\0\1" * 2 + b"\x88\xb5the capture ends").ljust(60, b"\0")
RECORD_HEADER_SIZE = 16


def inject(host, netdev, *frames):
    with host.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw:
        raw.bind((netdev, 0))
        for one in frames:
            raw.send(one)


@contextlib.contextmanager
def capturing(host, path, netdev="port1", selection="udp port 4791 or icmp", snap_length=2048):
    tcpdump = host.start("tcpdump", "-Z", "root", "-i", netdev, "-U", "--immediate-mode",
                         "-s", snap_length, "-B", "65536", "-w", path,
                         f"({selection}) or ether proto 0x88b5")
    tcpdump.until_it_says("listening on")
    yield
    # When it is stopped, tcpdump drops what it has yet to read.
    inject(host, netdev, LAST_FRAME)
    wait_for(lambda: LAST_FRAME in path.read_bytes(), "the capture to catch up")
    tcpdump.stop()
    path.write_bytes(path.read_bytes().partition(LAST_FRAME)[0][:-RECORD_HEADER_SIZE])


def dissect(capture, *options):
    return subprocess.check_output([*TSHARK, "-r", capture, *options], text=True)


def rows_of(capture, *fields, where=""):
    """Returns a list of those fields for each packet that matches the display filter `where`."""
    output = dissect(capture, "-Y", where, "-T", "fields", *(f"-e{field}" for field in fields))
    return [line.split("\t") for line in output.splitlines()]


def values_of(capture, where, field="frame.number"):
    return [value for [value] in rows_of(capture, field, where=where) if value]
