"""What is measured, where, and what it should reach."""

import resource

from tests.bench import measures as m
from tests.bench import setups
from tests.bench.row import Row, Target
from tests.bench.scorecard import SCORECARD
from tests.harness.guests import SIW_MODULE
from tests.harness.lab import SHARED_LINKS

SETUPS = {
    "veth": setups.veth(),
    **{link: setups.veth(link) for link in SHARED_LINKS},
    "socket-jumbo": setups.veth("socket", 9000),
    "bare-memif": setups.memif(9000, served=False),
    "memif": setups.memif(9000),
    "socket-standard": setups.veth("socket", 1500, "--roce-bulk-leg=off"),
    "bulk leg": setups.bridged(),
    "standard": setups.bridged("--roce-bulk-leg=off"),
    "routed": setups.routed,
    "one host": setups.one_host,
    **{f"guests-{stack}": setups.guests(stack) for stack in ("rxe", "roce", "siw", "iwarp")},
}


def raw_links():
    for link in ("af_packet", "af_xdp"):
        yield Row(f"testpmd on {link}", "Gbit/s",
                  m.testpmd(lambda host, link=link: f"net_{link}0,iface={host.netdev}"), "veth")
        yield Row(f"{link}: 64 KiB WRITE", "Gbit/s", m.bandwidth("write", "-n 3000"), link,
                  [Target(f"testpmd on {link}", 0.8)])
        yield Row(f"{link}: 8 B WRITE latency", "us", m.latency(), link,
                  [Target("bare relay, stay")])
        yield Row(f"{link}: 8 B WRITE rate", "M/s", m.rate(), link)
    yield Row("testpmd on memif", "Gbit/s",
              m.testpmd(lambda host: f"{host.dpdk_port},bsize=8192", 4096), "bare-memif")
    yield Row("memif: 64 KiB WRITE", "Gbit/s", m.sharing_pages(m.sleeping_writer), "memif",
              [Target("testpmd on memif", 0.8)])
    yield Row("memif: 64 KiB WRITE on iWARP", "Gbit/s",
              m.sharing_pages(m.on_iwarp(m.sleeping_writer)), "memif", [Target("testpmd on memif")])


def many_qps():
    bulk, small = "RoCE: 64 KiB WRITE", "1 QP, 512 deep: 8 B WRITE rate"
    yield Row(small, "M/s", m.rate("write", "-n 400000 -t 512"), "socket")
    for qps in (1000, 10000):
        yield Row(f"{qps} QPs: 64 KiB WRITE", "Gbit/s",
                  m.bandwidth("write", f"-q {qps} -t 2 -n {max(10000 // qps, 5)}"), "socket",
                  [Target(bulk, 0.8)])
        yield Row(f"{qps} QPs: 8 B WRITE rate", "M/s",
                  m.rate("write", f"-q {qps} -t 16 -n {max(400000 // qps, 64)}"), "socket",
                  [Target(small, 0.8)])
    for transport, on in (("RoCE", lambda measure: measure), ("iWARP", m.on_iwarp)):
        name = f"{transport}: SEND latency beside {{}}".format
        yield Row(name("a busy QP"), "us", on(m.latency_beside_writes(1)), "socket")
        yield Row(name("64 busy QPs"), "us", on(m.latency_beside_writes(64)), "socket",
                  [Target(name("a busy QP"), most=5)])
    yield Row("beside idle QPs: 8 B WRITE rate", "M/s", m.beside_idle_qps(m.rate()), "socket",
              [Target("RoCE: 8 B WRITE rate", 0.8)])
    yield Row("beside idle QPs: idle CPU", "% of a core", m.beside_idle_qps(m.idle_cpu), "socket",
              [Target(most=1)])


def lossy_rows(mode, operation, kib, shares):
    name = f"{mode}: {kib} KiB {operation.upper()}, {{}}% loss".format
    for percent, share in {0: None, **shares}.items():
        mib = 16 if mode == "standard" and percent == 5 else 128
        measure = m.bandwidth(operation, f"-n {mib * 1024 // kib}", kib * 1024)
        yield Row(name(percent), "Gbit/s", m.with_loss(measure, percent), mode,
                  [Target(name(0), share)] if percent else [])


def under_loss():
    for operation in ("send", "write", "read"):
        for kib in (4, 64, 1024):
            yield from lossy_rows("bulk leg", operation, kib, {1: 0.9, 5: 0.7})
        yield from lossy_rows("standard", operation, 64, {1: 0.7, 5: None})
    for percent in (0, 1, 5):
        yield Row(f"TCP: {percent}% loss", "Gbit/s",
                  m.with_loss(m.iperf3, percent, "meta l4proto tcp"), "standard",
                  [Target("TCP: 0% loss")] if percent else [])
    for operation in ("send", "write", "read"):
        name = f"{{}}: lossless 64 KiB {operation.upper()}".format
        yield Row(name("standard"), "Gbit/s", m.bandwidth(operation), "socket-standard")
        yield Row(name("bulk leg"), "Gbit/s", m.bandwidth(operation), "socket",
                  [Target(name("standard"), 0.97)])
    for control in ("reno", "cubic"):
        yield Row(f"TCP {control} beside one QP", "of the link", m.tcp_beside_a_qp(control),
                  "routed", [Target(least=0.33)])


def footprint():
    yield Row("idle memory", "MiB", m.idle_memory, "socket", [Target(most=64)])
    yield Row("memory for a QP", "KiB", m.memory_per_qp, "socket", [Target(most=4)])
    for link in [*SHARED_LINKS, "memif"]:
        yield Row(f"{link}: idle CPU", "% of a core", m.idle_cpu, link,
                  [Target(most=1)] if link != "memif" else [])


def costs():
    for end, name in enumerate(("sending", "receiving")):
        for per in ("packet", "byte"):
            yield Row(f"socket: {name}, per {per}", "cycles", m.cycles(end, per), "socket-jumbo")
            yield Row(f"memif: {name}, per {per}", "cycles", m.sharing_pages(m.cycles(end, per)),
                      "memif", [Target(most=500)] if per == "packet" else [])


def control_path():
    yield Row("connections", "/s", m.connections, "socket")
    yield Row("iwarp: connections", "/s", m.on_iwarp(m.connections), "socket")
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
    for case, transport in (("Connections", "roce"), ("Connections", "iwarp"), ("Regions", "roce"),
                            ("FailedQps", "roce"), ("ResolvedIds", "roce")):
        for unit, what in (("us", "time"), ("KiB", "memory")):
            name = f"{{}} {transport} {case.lower()}: {what}".format
            most = min(10000, sockets // 2 - 100) if transport == "iwarp" else 10000
            for count, targets in ((1000, []), (most, [Target(name(1000), most=1.5)])):
                yield Row(name(count), f"{unit} each", m.growth(case, transport, count, unit),
                          "socket", targets)


def in_guests():
    # A timed run leaves out its first quarter, which must outlast the stall that siw starts with.
    bulk, small = m.bandwidth("write", "-D 20 -t 16 -u 18"), m.latency("write", "-n 1000")
    for theirs, ours, ratio in [("rxe", "roce", 1.5), ("siw", "iwarp", 1)][:2 if SIW_MODULE else 1]:
        names = [f"guests, {theirs}: 64 KiB WRITE", f"guests, {theirs}: 8 B WRITE latency"]
        yield Row(names[0], "Gbit/s", bulk, f"guests-{theirs}")
        yield Row(names[1], "us", small, f"guests-{theirs}")
        yield Row(f"guests, our {ours}: 64 KiB WRITE", "Gbit/s", bulk, f"guests-{ours}",
                  [Target(names[0], ratio)])
        yield Row(f"guests, our {ours}: 8 B WRITE latency", "us", small, f"guests-{ours}",
                  [Target(names[1], most=1)])


# Memory is measured first, while the daemon is fresh.
ROWS = [*footprint(), *SCORECARD, *raw_links(), *many_qps(), *under_loss(), *costs(),
        *control_path(), *growth(), *in_guests()]
