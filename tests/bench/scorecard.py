"""The rows of `./dev bench --quick`: stock perftest with default settings, each beside a program
that does the least that the same work can take."""

from tests.bench import measures as m
from tests.bench.row import Row, Target

OPERATIONS = ["write", "read", "send"]


def bulk():
    yield Row("bare stream, descriptor", "Gbit/s", m.bare_stream("descriptor", 1024), "socket")
    for name in OPERATIONS:
        yield Row(f"RoCE: 64 KiB {name.upper()}", "Gbit/s", m.bandwidth(name), "socket",
                  [Target("bare stream, descriptor", 0.75)])
    yield Row("RoCE: 64 KiB WRITE, another user", "Gbit/s", m.as_another_user(m.bandwidth("write")),
              "socket", [Target("bare stream, descriptor", 0.75)])
    for name in OPERATIONS:
        yield Row(f"RoCE: 4 KiB {name.upper()}", "Gbit/s", m.bandwidth(name, size=4096), "socket",
                  [Target("bare stream, descriptor", 0.35)])

    yield Row("bare stream, mapped", "Gbit/s", m.bare_stream("mapped", 1024), "socket")
    for name in OPERATIONS:
        yield Row(f"RoCE: 64 KiB {name.upper()}, shared pages", "Gbit/s",
                  m.sharing_pages(m.bandwidth(name)), "socket",
                  [Target("bare stream, mapped", 0.6)])

    yield Row("iperf3", "Gbit/s", m.iperf3, "socket")
    for name in OPERATIONS:
        yield Row(f"iWARP: 64 KiB {name.upper()}", "Gbit/s", m.on_iwarp(m.bandwidth(name)),
                  "socket", [Target("iperf3", 0.6)])
    yield Row("iWARP: 64 KiB WRITE, shared pages", "Gbit/s",
              m.sharing_pages(m.on_iwarp(m.bandwidth("write"))), "socket", [Target("iperf3", 0.8)])


def latency():
    def row(name, measure, most):
        return Row(name, "us", measure, "socket",
                   [Target("bare relay, stay", most=most), Target("bare relay, copy")])

    for way in ("stay", "copy"):
        yield Row(f"bare relay, {way}", "us", m.bare_relay(way), "socket")
    for transport, on, most in (("RoCE", lambda each: each, 1.5), ("iWARP", m.on_iwarp, 1.75)):
        for name in ("write", "send"):
            yield row(f"{transport}: 8 B {name.upper()} latency", on(m.latency(name)), most)
        yield row(f"{transport}: 8 B READ, both ways", on(m.latency("read")), most + 1)
    yield row("RoCE: 8 B UD latency", m.latency("send", "-n 10000 -c UD"), 1.5)
    yield row("RoCE: 8 B SEND latency, p99", m.latency("send", column=7), 4)

    for way in ("sleep", "events"):
        yield Row(f"bare relay, {way}", "us", m.bare_relay(way), "socket")
    yield Row("RoCE: 8 B SEND latency, on events", "us", m.latency("send", "-n 10000 -e"), "socket",
              [Target("bare relay, sleep", most=1.25), Target("bare relay, events")])


def rate():
    yield Row("bare stream of 8 B, mapped", "M/s", m.bare_stream("mapped", 8), "socket")
    for name, measure in {
        "RoCE: 8 B SEND rate": m.rate("send"),
        "RoCE: 8 B SEND rate, another user": m.as_another_user(m.rate("send")),
        "iWARP: 8 B SEND rate": m.on_iwarp(m.rate("send")),
        "RoCE: 8 B WRITE rate, shared pages": m.sharing_pages(m.rate()),
    }.items():
        yield Row(name, "M/s", measure, "socket", [Target("bare stream of 8 B, mapped", 0.25)])
    yield Row("bare stream of 8 B, each", "M/s", m.bare_stream("each", 8), "socket")
    yield Row("RoCE: 8 B WRITE rate", "M/s", m.rate(), "socket",
              [Target("bare stream of 8 B, each", 0.7)])

    yield Row("TCP: requests", "k/CPU s", m.requests_per_cpu_second("tcp"), "socket")
    yield Row("RoCE: requests", "k/CPU s", m.requests_per_cpu_second("rdma"), "socket",
              [Target("TCP: requests", 0.6)])


def one_host():
    yield Row("iperf3 on lo", "Gbit/s", m.iperf3, "one host")
    for name in OPERATIONS:
        yield Row(f"one host: 64 KiB {name.upper()}", "Gbit/s", m.bandwidth(name), "one host",
                  [Target("iperf3 on lo", 0.8)])
    yield Row("UCX latency on lo", "us", m.ucx("tag_lat", 8, 20000, 1), "one host")
    for name in ("write", "send"):
        yield Row(f"one host: 8 B {name.upper()} latency", "us", m.latency(name), "one host",
                  [Target("UCX latency on lo", most=1.5)])
    yield Row("UCX rate on lo", "M/s", m.ucx("tag_bw", 8, 200000, 7, 1e-6), "one host")
    yield Row("one host: 8 B SEND rate", "M/s", m.rate("send"), "one host",
              [Target("UCX rate on lo", 8)])


SCORECARD = [row for group in (bulk, latency, rate, one_host) for row in group()]
