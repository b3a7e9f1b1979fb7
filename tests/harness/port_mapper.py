"""The iWARP port mapper's datagrams, as iwpmd has them. This shares no code with the product."""

import collections
import ipaddress
import socket
import struct

PORT = 3935
REQUEST, ACCEPT, ACK, REJECT = range(4)
LAYOUT = struct.Struct("!BxHHHQ16s16s")
# The two ends are each an address and a port.
Message = collections.namedtuple("Message", "kind handle connecting accepting")


def pack(message, filler=b"\0"):
    near, far = (ipaddress.ip_address(end[0]) for end in (message.connecting, message.accepting))
    addresses = [address.packed.ljust(16, filler) for address in (near, far)]
    is_request = message.kind == REQUEST
    head = LAYOUT.pack(message.kind << 4 | far.version, message.connecting[1] if is_request else 0,
                       message.accepting[1], message.connecting[1], message.handle, *addresses)
    return head + addresses[0] * is_request


def unpack(datagram):
    first, _, far_port, near_port, handle, *addresses = LAYOUT.unpack_from(datagram)
    size = {4: 4, 6: 16}[first & 15]
    near, far = (str(ipaddress.ip_address(address[:size])) for address in addresses)
    message = Message(first >> 4, handle, (near, near_port), (far, far_port))
    assert pack(message) == datagram
    return message


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def open_socket(host, address, port=0):
    with host.entered():
        udp = socket.socket(family_of(address), socket.SOCK_DGRAM)
    udp.settimeout(30)
    udp.bind((address, port))
    return udp
