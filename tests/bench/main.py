"""Measures verbsd beside other software on the same link. Each host has one core to itself."""

import argparse
import json
import os
import re
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Callable, NamedTuple

from tests import gtest
from tests.iwarp import OnIwarp
from tests.lab import SHARED_LINKS, Lab, result_rows, run_pair, run_tool, serve

# The Ethernet frame that carries 1024 bytes of a WRITE.
PAYLOAD, FRAME = 1024, 1082


def perftest(command, column, scale=1):
    def measure(client, server):
        way = "-R" if isinstance(client, OnIwarp) else "-x 1"
        return result_rows(run_tool(server, client, f"{command} {way} -F"))[0][column] * scale
    return measure


def bandwidth(operation):
    return perftest(f"ib_{operation}_bw -s 65536 -n 4000 --report_gbits", 3)


def latency(operation, column=4):
    return perftest(f"ib_{operation}_lat -s 8 -n 10000", column)


def rate():
    return perftest("ib_write_bw -s 8 -n 100000", 4, 1e3)


def plain_pair(client, server, server_command, client_command, env=None):
    serving = server.start(*server_command.split(), env=env)
    serving.until(server.is_listening, "listening")
    output = client.run(*client_command.split(), env=env)
    serving.finish()
    return output


def ucx(test, size, count, column, scale=1):
    def measure(client, server):
        output = plain_pair(client, server, "ucx_perftest",
                            f"ucx_perftest {server.ipv4} -t {test} -s {size} -n {count} -w 100 -f",
                            env={"UCX_TLS": "tcp"})
        return result_rows(output)[-1][column] * scale
    return measure


def iperf3(client, server):
    output = plain_pair(client, server, "iperf3 -s -1", f"iperf3 -c {server.ipv4} -t 2 -J")
    return json.loads(output)["end"]["sum_received"]["bits_per_second"] / 1e9


def testpmd(client, server):
    """Counts the payload that its frames would carry, as perftest does."""
    def start(host, *options):
        cpu = host.prefix[-1]
        return host.start("stdbuf", "-oL", "dpdk-testpmd", "--no-huge", "-m", "256", "--no-pci",
                          "--no-shconf", "--no-telemetry", "--lcores", f"0@{cpu},1@{cpu}",
                          "--vdev", f"net_af_packet0,iface={host.netdev}", "--",
                          "--total-num-mbufs", "4096", "--stats-period", "1", *options)

    def rates():
        return [int(rate) for rate in re.findall(r"Rx-pps:\s+(\d+)", receiver.output) if int(rate)]

    receiver = start(server, "--forward-mode", "rxonly")
    sender = start(client, "--forward-mode", "txonly", "--txpkts", FRAME,
                   "--eth-peer", f"0,{server.mac}", "--tx-ip", f"{client.ipv4},{server.ipv4}")
    receiver.until(lambda: len(rates()) >= 4, "four samples")
    packets = statistics.median(rates()[1:4])
    for process in (sender, receiver):
        process.popen.send_signal(signal.SIGINT)
        process.finish(None)
    return packets * PAYLOAD * 8 / 1e9


def idle_cpu(client, _):
    """With a program that has a device open."""
    def nanoseconds():
        tasks = Path(f"/proc/{client.daemon.pid}/task").iterdir()
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)

    idler = client.start_rdma("stdbuf", "-oL", "ibv_asyncwatch")
    idler.until_it_says("async event FD")
    start = nanoseconds()
    time.sleep(2)
    used = nanoseconds() - start
    idler.stop()
    return used / 2e9 * 100


def idle_memory(client, _):
    status = Path(f"/proc/{client.daemon.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024


def connections(client, server):
    output = run_pair(server, client, f"cmtime -b {server.ipv4} -c 500",
                      f"cmtime -s {server.ipv4} -c 500", server_ends=False)
    steps = dict(re.findall(r"^(\w[\w ]*?) *:.* ([\d.]+)$", output, re.M))
    return 1e6 / sum(float(steps[step]) for step in
                     ("create id", "resolve addr", "resolve route", "create qp", "connect"))


def own_program(case):
    def measure(client, _):
        report = client.lab.dir / "rates.json"
        client.start_rdma(*gtest.command("bench-rates", f"Rates.{case}"),
                          f"--gtest_output=json:{report}").finish()
        return float(json.loads(report.read_text())["testsuites"][0]["testsuite"][0]["value"])
    return measure


def write_call(preloaded):
    def measure(client, _):
        start = client.start_rdma if preloaded else client.start
        output = start("dd", "if=/dev/zero", "of=/dev/null", "bs=1", "count=1000000").finish()
        return float(re.search(r"copied, ([\d.]+) s", output)[1]) * 1000
    return measure


def adaptive_events(client, server):
    client.stop_daemon()
    client.start_daemon("--adaptive-moderation")
    value = own_program("Events")(client, server)
    client.stop_daemon()
    client.start_daemon()
    return value


class Row(NamedTuple):
    name: str
    unit: str
    measure: Callable
    reference: str | None = None  # The row that it is compared with.
    setup: str = "af_packet"


IPERF3, TESTPMD = "iperf3", "testpmd on af_packet"
UCX_LATENCY, UCX_RATE = "UCX 8 B put latency", "UCX 8 B put rate"
LINKS = [*SHARED_LINKS, "memif"]


def transfer_rows(setup):
    operations = ["write", "read", "send"] if setup in ("socket", "iwarp") else ["write"]
    return [
        *(Row(f"{setup}: 64 KiB {operation.upper()}", "Gbit/s", bandwidth(operation),
              TESTPMD if setup == "af_packet" else IPERF3, setup) for operation in operations),
        Row(f"{setup}: 8 B WRITE latency", "us", latency("write"), UCX_LATENCY, setup),
        Row(f"{setup}: the same, p99", "us", latency("write", 7), UCX_LATENCY, setup),
        Row(f"{setup}: 8 B WRITE rate", "k/s", rate(), UCX_RATE, setup)]


ROWS = [
    Row(IPERF3, "Gbit/s", iperf3),
    Row("UCX 64 KiB put", "Gbit/s", ucx("ucp_put_bw", 65536, 5000, 5, 8 * 2**20 / 1e9)),
    Row(UCX_LATENCY, "us", ucx("ucp_put_lat", 8, 10000, 1)),
    Row(UCX_RATE, "k/s", ucx("ucp_put_bw", 8, 100000, 7, 1e-3)),
    Row(TESTPMD, "Gbit/s", testpmd),
    *(row for setup in [*LINKS, "iwarp", "iwarp-memif"] for row in transfer_rows(setup)),
    *(Row(f"{link}: idle CPU", "% of a core", idle_cpu, setup=link) for link in LINKS),
    Row("idle memory", "MiB", idle_memory),
    Row("connections", "/s", connections),
    Row("iwarp: connections", "/s", connections, setup="iwarp"),
    Row("registrations of 64 KiB", "/s", own_program("Registrations")),
    Row("window binds", "/s", own_program("WindowBinds")),
    Row("events, no moderation", "/completion", own_program("Events")),
    Row("events, 16 or 500 us", "/completion", own_program("ModeratedEvents")),
    Row("events, adaptive", "/completion", adaptive_events),
    Row("read and write", "ns", write_call(False)),
    Row("the same with the shim", "ns", write_call(True), "read and write"),
]

# A row, the least and the most that it may be: as a ratio, if it is compared with another.
FLOORS = [("af_packet: 64 KiB WRITE", 0.5, None), ("af_packet: 8 B WRITE latency", None, 3),
          ("af_packet: idle CPU", None, 1)]


def set_up(lab, setup):
    allowed = sorted(os.sched_getaffinity(0))
    cpus = allowed[0], allowed[-1]
    link = setup if setup in SHARED_LINKS else "af_packet"
    hosts = serve(lab.memif_hosts(cpus) if "memif" in setup
                  else lab.cabled_hosts(cpus, links=(link, link)))
    return [OnIwarp(host) for host in hosts] if "iwarp" in setup else hosts


def measure_all(rows, rounds):
    """Rounds are interleaved, so that a noisy minute does not fall on one row alone."""
    samples = {row.name: [] for row in rows}
    for number in range(1, rounds + 1):
        print(f"round {number} of {rounds}", file=sys.stderr)
        for setup in dict.fromkeys(row.setup for row in rows):
            with Lab() as lab:
                hosts = set_up(lab, setup)
                for row in (row for row in rows if row.setup == setup):
                    samples[row.name].append(row.measure(*hosts))
    return samples


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to measure")
    options = parser.parse_args()
    rows = [row for row in ROWS if re.search(options.only, row.name)]
    samples = measure_all(rows, options.rounds)

    median = {name: statistics.median(values) for name, values in samples.items()}
    score = {}
    print(f"{'':32}{'median':>10} {'':12}{'range':>20}")
    for name, unit, _, reference, _ in rows:
        spread = f"{min(samples[name]):.5g} to {max(samples[name]):.5g}"
        line = f"{name:32}{median[name]:10.2f} {unit:12}{spread:>20}"
        if reference is None:
            score[name] = median[name]
        elif reference in median:
            score[name] = median[name] / median[reference]
            line += f"  {score[name]:.2f} x {reference}"
        print(line)

    missed = False
    for name, least, most in (floor for floor in FLOORS if floor[0] in score):
        holds = score[name] >= least if most is None else score[name] <= most
        bound = f"at least {least}" if most is None else f"at most {most}"
        print(f"{'holds' if holds else 'MISSED'}: {name}, {score[name]:.2f} ({bound})")
        missed |= not holds
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
