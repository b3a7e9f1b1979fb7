"""Builds RoCEv2 frames with scapy."""

import struct

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Dot1Q, Ether


def frame(client, server, ip=None, vlan=None, payload=b"", **bth):
    link = Ether(src=client.mac, dst=server.mac)
    if vlan is not None:
        link /= Dot1Q(vlan=vlan)
    # The socket link cannot see the IP flags, and computes the ICRC as if DF were set.
    return bytes(link / IP(**{"src": client.ipv4, "dst": server.ipv4, "flags": "DF"} | (ip or {}))
                 / UDP(sport=50000, dport=4791, chksum=0)
                 / BTH(**{"opcode": 4, "dqpn": 0x1234} | bth) / payload)


def gsi(qkey, size):
    return {"opcode": 0x64, "dqpn": 1, "payload": struct.pack(">II", qkey, 1) + bytes(size)}
