"""What is measured, where, and what it should reach."""

import resource
from typing import Callable, NamedTuple

from tests.bench import measures as m
from tests.bench import setups
from tests.harness.guests import SIW_MODULE
from tests.harness.lab import SHARED_LINKS


class Target(NamedTuple):
    """Bounds a row, or its ratio to another. With no bound, the ratio is only shown."""
    reference: str | None = None
    least: float | None = None
    most: float | None = None


class Row(NamedTuple):
    name: str
    unit: str
    measure: Callable
    setup: str
    targets: list[Target] = []


SETUPS = {
    "veth": setups.veth(),
    **{link: setups.veth(link) for link in SHARED_LINKS},
    "socket-jumbo": setups.veth("socket", 9000),
    "iwarp": setups.on_iwarp(setups.veth("socket")),
    "bare-memif": setups.memif(9000, served=False),
    "memif": setups.memif(9000),
    "iwarp-memif": setups.on_iwarp(setups.memif(9000)),
    "socket-standard": setups.veth("socket", 1500, "--roce-bulk-leg=off"),
    "bulk leg": setups.bridged(),
    "standard": setups.bridged("--roce-bulk-leg=off"),
    "local": setups.busy_worker,
    **{f"guests-{stack}": setups.guests(stack) for stack in ("rxe", "roce", "siw", "iwarp")},
}

IPERF3, UCX_BULK = "iperf3", "UCX 64 KiB put"
UCX_LATENCY, UCX_RATE = "UCX 8 B put latency", "UCX 8 B put rate"
OPERATIONS = ["write", "read", "send"]


def references():
    yield Row(IPERF3, "Gbit/s", m.iperf3, "veth")
    yield Row(UCX_BULK, "Gbit/s", m.ucx("ucp_put_bw", 65536, 5000, 5, 8 * 2**20 / 1e9), "veth")
    yield Row(UCX_LATENCY, "us", m.ucx("ucp_put_lat", 8, 10000, 1), "veth")
    yield Row(UCX_RATE, "k/s", m.ucx("ucp_put_bw", 8, 50000, 7, 1e-3), "veth")
    for link in ("af_packet", "af_xdp"):
        yield Row(f"testpmd on {link}", "Gbit/s",
                  m.testpmd(lambda host, link=link: f"net_{link}0,iface={host.netdev}"), "veth")
    yield Row("testpmd on memif", "Gbit/s",
              m.testpmd(lambda host: f"{host.dpdk_port},bsize=8192", 4096), "bare-memif")
    yield Row("shared-memory round trip", "us", m.own_program("Bare.RoundTrip", False), "veth")
    yield Row("memcpy of 64 KiB", "Gbit/s", m.own_program("Bare.Copy", False), "veth")


def two_hosts():
    for operation in OPERATIONS:
        yield Row(f"socket: 64 KiB {operation.upper()}", "Gbit/s", m.bandwidth(operation), "socket",
                  [Target(IPERF3, 0.5), Target(UCX_BULK, 2),
                   Target(f"socket, no bulk leg: 64 KiB {operation.upper()}")])
    for operation in OPERATIONS:
        yield Row(f"iwarp: 64 KiB {operation.upper()}", "Gbit/s", m.bandwidth(operation), "iwarp",
                  [Target(IPERF3, 0.6)])
    for link in ("af_packet", "af_xdp"):
        yield Row(f"{link}: 64 KiB WRITE", "Gbit/s", m.bandwidth("write", "-n 3000"), link,
                  [Target(f"testpmd on {link}", 0.8)])
    for setup in [*SHARED_LINKS, "iwarp"]:
        median, default = f"{setup}: 8 B WRITE latency", setup == "socket"
        yield Row(median, "us", m.latency(), setup, [Target(UCX_LATENCY, most=default and 1)])
        yield Row(f"{setup}: the same, p99", "us", m.latency(7), setup,
                  [Target(median, most=default and 3)])
        yield Row(f"{setup}: 8 B WRITE rate", "k/s", m.rate(), setup,
                  [Target(UCX_RATE, default and 10)])
    yield Row("socket: 8 B WRITE rate, shared pages", "k/s", m.sharing_pages(m.rate()), "socket",
              [Target(UCX_RATE)])
    for setup in ("memif", "iwarp-memif"):
        yield Row(f"{setup}: 64 KiB WRITE", "Gbit/s", m.sharing_pages(m.sleeping_writer), setup,
                  [Target("testpmd on memif", 0.6)])


def one_host():
    yield Row("local: 8 B WRITE latency", "us", m.own_program("Local.Latency"), "local",
              [Target("shared-memory round trip", most=5)])
    yield Row("local: 8 B WRITE rate", "k/s", m.own_program("Local.Rate"), "local",
              [Target(UCX_RATE, 50)])
    yield Row("local: 64 KiB WRITE", "Gbit/s", m.own_program("Local.Bandwidth"), "local",
              [Target("memcpy of 64 KiB", 0.4)])


def many_qps():
    bulk, small = "socket: 64 KiB WRITE", "socket: 8 B WRITE rate"
    for qps in (1000, 10000):
        yield Row(f"{qps} QPs: 64 KiB WRITE", "Gbit/s",
                  m.bandwidth("write", f"-q {qps} -t 2 -n {max(10000 // qps, 5)}"), "socket",
                  [Target(bulk, 0.8)])
        yield Row(f"{qps} QPs: 8 B WRITE rate", "k/s",
                  m.rate(f"-q {qps} -t 16 -n {max(400000 // qps, 64)}"), "socket",
                  [Target(small, 0.8)])
    yield Row("beside idle QPs: 8 B WRITE rate", "k/s", m.beside_idle_qps(m.rate()), "socket",
              [Target(small, 0.8)])
    yield Row("beside idle QPs: idle CPU", "% of a core", m.beside_idle_qps(m.idle_cpu), "socket",
              [Target(most=1)])


def under_loss():
    for mode in ("bulk leg", "standard"):
        for operation in ("write", "read"):
            name = f"{mode}: {operation.upper()}, {{}}% loss".format
            for percent, share in ((0, None), (1, 0.8), (5, 0.5)):
                target = Target(name(0), mode == "bulk leg" and share) if percent else \
                    Target(f"standard: {operation.upper()}, 0% loss", 0.95)
                messages = 200 if mode == "standard" and percent == 5 else 2000
                yield Row(name(percent), "Gbit/s",
                          m.with_loss(m.bandwidth(operation, f"-n {messages}"), percent), mode,
                          [target] if target.reference != name(percent) else [])
    for percent in (0, 1, 5):
        yield Row(f"TCP: {percent}% loss", "Gbit/s",
                  m.with_loss(m.iperf3, percent, "meta l4proto tcp"), "standard",
                  [Target("TCP: 0% loss")] if percent else [])
    for operation in ("write", "read"):
        yield Row(f"socket, no bulk leg: 64 KiB {operation.upper()}", "Gbit/s",
                  m.bandwidth(operation), "socket-standard")


def footprint():
    yield Row("idle memory", "MiB", m.idle_memory, "socket", [Target(most=64)])
    yield Row("memory for a QP", "KiB", m.memory_per_qp, "socket", [Target(most=4)])
    for link in [*SHARED_LINKS, "memif"]:
        yield Row(f"{link}: idle CPU", "% of a core", m.idle_cpu, link,
                  [Target(most=1)] if link != "memif" else [])


def costs():
    for end, name in enumerate(("sending", "receiving")):
        for mtu in (1024, 4096):
            yield Row(f"socket: {name} {mtu} B", "ns/packet", m.cost_per_packet(end, mtu),
                      "socket-jumbo")
            yield Row(f"memif: {name} {mtu} B", "ns/packet",
                      m.sharing_pages(m.cost_per_packet(end, mtu)), "memif")


def control_path():
    yield Row("connections", "/s", m.connections, "socket")
    yield Row("iwarp: connections", "/s", m.connections, "iwarp")
    yield Row("registrations of 64 KiB", "/s", m.own_program("Rates.Registrations"), "socket")
    yield Row("window binds", "/s", m.own_program("Rates.WindowBinds"), "socket")
    events = m.own_program("Rates.Events")
    yield Row("events, no moderation", "/completion", events, "socket")
    yield Row("events, 16 or 500 us", "/completion", m.own_program("Rates.ModeratedEvents"),
              "socket")
    yield Row("events, adaptive", "/completion", m.with_options(events, "--adaptive-moderation"),
              "socket")
    yield Row("read and write", "ns", m.write_call(False), "socket")
    yield Row("the same with the shim", "ns", m.write_call(True), "socket",
              [Target("read and write")])


def growth():
    sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for case, transport in (("Connections", "roce"), ("Connections", "iwarp"), ("Regions", "roce")):
        for unit, what in (("us", "time"), ("KiB", "memory")):
            name = f"{{}} {transport} {case.lower()}: {what}".format
            most = min(10000, sockets // 2 - 100) if transport == "iwarp" else 10000
            for count, targets in ((1000, []), (most, [Target(name(1000), most=1.5)])):
                yield Row(name(count), f"{unit} each", m.growth(case, transport, count, unit),
                          "socket", targets)


def in_guests():
    # A timed run leaves out its first quarter, which must outlast the stall that siw starts with.
    bulk, small = m.bandwidth("write", "-D 20 -t 16 -u 18"), m.latency(count=1000)
    for theirs, ours, ratio in [("rxe", "roce", 2), ("siw", "iwarp", 1)][:2 if SIW_MODULE else 1]:
        names = [f"guests, {theirs}: 64 KiB WRITE", f"guests, {theirs}: 8 B WRITE latency"]
        yield Row(names[0], "Gbit/s", bulk, f"guests-{theirs}")
        yield Row(names[1], "us", small, f"guests-{theirs}")
        yield Row(f"guests, our {ours}: 64 KiB WRITE", "Gbit/s", bulk, f"guests-{ours}",
                  [Target(names[0], ratio)])
        yield Row(f"guests, our {ours}: 8 B WRITE latency", "us", small, f"guests-{ours}",
                  [Target(names[1], most=1 / ratio)])


# Memory is measured first, while the daemon is fresh.
ROWS = [row for group in (references, footprint, two_hosts, one_host, many_qps, under_loss,
                          costs, control_path, growth, in_guests) for row in group()]
