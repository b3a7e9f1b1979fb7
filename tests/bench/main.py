"""Measures verbsd beside other software on one veth link. Each host has one core to itself."""

import argparse
import json
import os
import re
import signal
import statistics
import sys
import time
from pathlib import Path

from tests import gtest
from tests.lab import Lab, result_rows, run_pair, run_tool

# The Ethernet frame that carries 1024 bytes of a WRITE.
PAYLOAD, FRAME = 1024, 1082


def perftest(command, column, scale=1):
    def measure(client, server):
        return result_rows(run_tool(server, client, f"{command} -x 1 -F"))[0][column] * scale
    return measure


def bandwidth(operation):
    return perftest(f"ib_{operation}_bw -s 65536 -n 4000 --report_gbits", 3)


def latency(operation, column=4):
    return perftest(f"ib_{operation}_lat -s 8 -n 10000", column)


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


def adaptive_events(client, server):
    client.stop_daemon()
    client.start_daemon("--adaptive-moderation")
    value = own_program("Events")(client, server)
    client.stop_daemon()
    client.start_daemon()
    return value


# Name, unit, how to measure it, and the row that it is compared with.
TESTPMD, UCX_LATENCY, UCX_RATE = "testpmd on af_packet", "UCX 8 B put latency", "UCX 8 B put rate"
ROWS = [
    ("iperf3", "Gbit/s", iperf3, None),
    ("UCX 64 KiB put", "Gbit/s", ucx("ucp_put_bw", 65536, 5000, 5, 8 * 2**20 / 1e9), None),
    (TESTPMD, "Gbit/s", testpmd, None),
    ("64 KiB WRITE", "Gbit/s", bandwidth("write"), TESTPMD),
    ("64 KiB READ", "Gbit/s", bandwidth("read"), TESTPMD),
    ("64 KiB SEND", "Gbit/s", bandwidth("send"), TESTPMD),
    (UCX_LATENCY, "us", ucx("ucp_put_lat", 8, 10000, 1), None),
    ("8 B WRITE latency", "us", latency("write"), UCX_LATENCY),
    ("8 B WRITE latency, p99", "us", latency("write", 7), UCX_LATENCY),
    ("8 B SEND latency", "us", latency("send"), UCX_LATENCY),
    ("8 B READ round trip", "us", latency("read"), None),
    (UCX_RATE, "k/s", ucx("ucp_put_bw", 8, 100000, 7, 1e-3), None),
    ("8 B WRITE rate", "k/s", perftest("ib_write_bw -s 8 -n 100000", 4, 1e3), UCX_RATE),
    ("connections", "/s", connections, None),
    ("registrations of 64 KiB", "/s", own_program("Registrations"), None),
    ("window binds", "/s", own_program("WindowBinds"), None),
    ("events, no moderation", "/completion", own_program("Events"), None),
    ("events, 16 or 500 us", "/completion", own_program("ModeratedEvents"), None),
    ("events, adaptive", "/completion", adaptive_events, None),
    ("idle CPU", "% of a core", idle_cpu, None),
    ("idle memory", "MiB", idle_memory, None),
]

# A row, the least and the most that it may be: as a ratio, if it is compared with another.
FLOORS = [("64 KiB WRITE", 0.5, None), ("8 B WRITE latency", None, 3), ("idle CPU", None, 1)]


def measure_all(rows, rounds):
    """Rounds are interleaved, so that a noisy minute does not fall on one row alone."""
    cpus = sorted(os.sched_getaffinity(0))
    samples = {row[0]: [] for row in rows}
    with Lab() as lab:
        hosts = lab.cabled_hosts(cpus=(cpus[0], cpus[-1]))
        for host in hosts:
            host.start_daemon()
        for number in range(1, rounds + 1):
            print(f"round {number} of {rounds}", file=sys.stderr)
            for name, _, measure, _ in rows:
                samples[name].append(measure(*hosts))
    return samples


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to measure")
    options = parser.parse_args()
    rows = [row for row in ROWS if re.search(options.only, row[0])]
    samples = measure_all(rows, options.rounds)

    median = {name: statistics.median(values) for name, values in samples.items()}
    score = {}
    print(f"{'':26}{'median':>10} {'':12}{'range':>20}")
    for name, unit, _, reference in rows:
        spread = f"{min(samples[name]):.5g} to {max(samples[name]):.5g}"
        line = f"{name:26}{median[name]:10.2f} {unit:12}{spread:>20}"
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
