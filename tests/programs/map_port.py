"""Usage: map_port.py IWPMD_PID ADDRESS PORT

Asks iwpmd for a mapping, as the driver of a hardware RNIC does, and prints the TCP port that it
gets. siw never asks for one."""

import os
import socket
import struct
import sys

NETLINK_RDMA, NLM_F_REQUEST = 20, 1
CLIENT = 1  # iw_cm is client 2, and keeps its own registration.
REGISTER, ADD_MAPPING = 0, 1
MAPPED_ADDRESS = 3


def call(netlink, operation, *values):
    """Sends the values as attributes 1, 2 and so on, and returns the reply's attributes."""
    body = b"".join(struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
                    for kind, value in enumerate(values, 1))
    head = struct.pack("IHHII", 16 + len(body), CLIENT << 10 | operation, NLM_F_REQUEST, 1,
                       os.getpid())
    netlink.sendto(head + body, (int(sys.argv[1]), 0))
    rest, attributes = netlink.recv(4096)[16:], {}
    while rest:
        size, kind = struct.unpack_from("HH", rest)
        attributes[kind], rest = rest[4:size], rest[size + -size % 4:]
    return attributes


with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA) as netlink:
    netlink.settimeout(60)
    netlink.bind((os.getpid(), 0))
    zero = bytes(4)
    call(netlink, REGISTER, zero, b"eth0\0", b"rnic0\0", b"iWarpPortMapperUser\0")
    address = struct.pack("H", socket.AF_INET) + struct.pack("!H", int(sys.argv[3])) + \
        socket.inet_aton(sys.argv[2])
    reply = call(netlink, ADD_MAPPING, zero, address.ljust(128, b"\0"), zero)
    print(struct.unpack_from("!H", reply[MAPPED_ADDRESS], 2)[0])
