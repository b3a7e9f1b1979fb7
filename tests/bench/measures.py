"""Measurements. Each is, or returns, a function of a client and a server that gives one figure."""

import json
import re
import signal
import statistics
import time
from pathlib import Path

from tests.harness import gtest
from tests.harness.daemon_tools import status_kib
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import (NOBODY, lose_packets, result_rows, run_pair, run_tool, start_pair,
                               start_server, until_released, wait_for)
from tests.harness.stock_tools import start_endless_traffic

IDLE_QPS = 10000


def perftest(command, column, scale=1):
    def measure(client, server):
        flags = "-R" if getattr(client, "is_iwarp", False) else "-x 1"
        output = run_tool(server, client, f"{command} {flags} -F")
        figure = result_rows(output)[0][column] * scale
        # perftest may report 0 and exit normally. Its output then says why.
        assert figure > 0, output
        return figure
    return measure


def bandwidth(operation, options=None, size=65536):
    options = options or f"-n {min(2**30 // size, 100000)}"
    return perftest(f"ib_{operation}_bw -s {size} {options} --report_gbits -N", 4, size * 8e-3)


def latency(operation="write", options="-n 10000", column=4):
    no_inline = "-I 0" if operation in ("send", "write") else ""
    return perftest(f"ib_{operation}_lat -s 8 {no_inline} {options}", column)


def rate(operation="write", options="-n 300000"):
    return perftest(f"ib_{operation}_bw -s 8 {options} -N", 4)


def latency_beside_writes(qps):
    """Times SENDs while other programs WRITE on so many QPs. The timed programs have the workers'
    priority, so that it is the daemon and not the kernel that makes them wait."""
    def start(client, server, command, port):
        def listening():
            return f":{port}" in json.dumps(server.report("res")["cm_id"])

        command += f" -R -F -p {port}"
        return start_pair(server, client, command, f"{command} {server.ipv4}", listening)

    def measure(client, server):
        before = server.counters()["rx_write_requests"]
        writers = start(client, server,
                        f"ib_write_bw -s 262144 -q {qps} -t {512 // qps} -Q 1 -D 100", 18515)
        wait_for(lambda: server.counters()["rx_write_requests"] > before + 1024, "WRITEs")
        command = "nice -n -20 ib_send_lat -e -s 8 -I 0 -n 1000"
        serving, calling = start(client, server, command, 18516)
        figure = result_rows(calling.finish())[0][4]
        for program in (serving, *writers):
            program.stop()
        until_released(client, server)
        return figure
    return measure


def on_iwarp(measure):
    return lambda *hosts: measure(*map(OnIwarp, hosts))


def as_another_user(measure):
    """The programs run as a user other than the daemon's, as they do with the service."""
    def demoted(*hosts):
        for host in hosts:
            host.prefix += NOBODY
        value = measure(*hosts)
        for host in hosts:
            del host.prefix[-len(NOBODY):]
        return value
    return demoted


def sharing_pages(measure):
    def shared(*ends):
        hosts = [getattr(end, "host", end) for end in ends]
        for host in hosts:
            host.share_pages = True
        value = measure(*ends)
        for host in hosts:
            host.share_pages = False
        return value
    return shared


def with_loss(measure, percent, *which):
    """Drops packets in both directions. The rule is installed even for 0%, since it costs time."""
    def lossy(client, server):
        dropped = lose_packets(client.switch, percent, *which)
        value = measure(client, server)
        assert (dropped() > 0) == (percent > 0)
        client.switch.run("nft", "flush ruleset")
        return value
    return lossy


def with_options(measure, *options):
    """Restarts the daemons with those options for the measurement, and without them afterwards."""
    def restart(hosts, *wanted):
        for host in hosts:
            host.stop_daemon()
            host.start_daemon(*wanted)

    def restarted(*hosts):
        restart(hosts, *options)
        value = measure(*hosts)
        restart(hosts)
        return value
    return restarted


# Our own programs.

def own_program(case, field="value", env=None):
    def measure(client, _):
        report = client.lab.dir / "rates.json"
        command = *gtest.command("bench-rates", case), f"--gtest_output=json:{report}"
        client.start_rdma(*command, env=env).finish()
        return float(json.loads(report.read_text())["testsuites"][0]["testsuite"][0][field])
    return measure


def growth(case, transport, count, unit):
    """Measures the cost per object on a fresh daemon, which has no freed memory to reuse."""
    def measure(client, server):
        env = {"COUNT": str(count), "DAEMON": str(client.daemon.pid),
               "VERBSD_DEVICES": f"{transport}_{client.netdev}"}
        return own_program(f"Growth.{case}", field=unit, env=env)(client, server)
    # Both ends of 9,900 iWARP connections can take more than one user's share of descriptors.
    return with_options(measure, "--set=limits.per_user.descriptors=unlimited")


def sleeping_writer(client, server):
    program = gtest.program("bench-sleeping-writer")
    return float(run_pair(server, client, f"{program} serve {server.ipv4}",
                          f"{program} write {server.ipv4}"))


def start_bare(host, name, *arguments):
    program = host.start(gtest.program(f"bench-bare-{name}"), *arguments)
    program.until_it_says("listening")
    return program


def bare_stream(way, size):
    """Gives Gbit/s for full packets, and millions of packets a second for short ones."""
    def measure(client, server):
        receiver = start_bare(server, "stream", "receive", way, size, server.ipv4)
        client.run(gtest.program("bench-bare-stream"), "send", way, size, server.ipv4)
        packets = float(receiver.finish().split()[-1])
        return packets * size * 8e-9 if size >= 1024 else packets / 1e6
    return measure


def bare_relay(way):
    def measure(client, server):
        second = start_bare(server, "relay", "second", way, server.ipv4, client.ipv4)
        first = start_bare(client, "relay", "first", way, client.ipv4, server.ipv4)
        second.finish()
        return float(first.finish().split()[-1])
    return measure


def requests_per_cpu_second(kind):
    """Counts the CPU time of both programs and both daemons, and gives thousands of requests."""
    def measure(client, server):
        program = gtest.program("bench-request-reply")
        before = cpu_seconds(client) + cpu_seconds(server)
        serving = start_server(server, program, "serve", kind, server.ipv4)
        outputs = [client.start_rdma(program, "ask", kind, server.ipv4).finish(), serving.finish()]
        seconds = cpu_seconds(client) + cpu_seconds(server) - before
        seconds += sum(float(output.split()[1]) for output in outputs)
        return int(outputs[0].split()[0]) / seconds / 1e3
    return measure


def hold_idle_qps(host):
    holder = host.start_rdma(*gtest.command("bench-rates", "Rates.HoldIdleQps"))
    holder.until_it_says(f"holding {IDLE_QPS}")
    return holder


def beside_idle_qps(measure):
    def beside(*hosts):
        holders = [hold_idle_qps(host) for host in hosts]
        value = measure(*hosts)
        for holder in holders:
            holder.stop()
        return value
    return beside


def connections(client, server):
    output = run_pair(server, client, f"cmtime -b {server.ipv4} -c 500",
                      f"cmtime -s {server.ipv4} -c 500", server_ends=False)
    steps = dict(re.findall(r"^(\w[\w ]*?) *:.* ([\d.]+)$", output, re.M))
    return 1e6 / sum(float(steps[step]) for step in
                     ("create id", "resolve addr", "resolve route", "create qp", "connect"))


def write_call(preloaded):
    def measure(client, _):
        start = client.start_rdma if preloaded else client.start
        output = start("dd", "if=/dev/zero", "of=/dev/null", "bs=1", "count=1000000").finish()
        return float(re.search(r"copied, ([\d.]+) s", output)[1]) * 1000
    return measure


# The daemon's footprint.

def idle_memory(client, _):
    return status_kib(client, "VmRSS") / 1024


def memory_per_qp(client, _):
    """Rings are shared memory, so they do not count here."""
    before = status_kib(client, "RssAnon")
    holder = hold_idle_qps(client)
    grown = status_kib(client, "RssAnon") - before
    holder.stop()
    return grown / IDLE_QPS


def cpu_seconds(host):
    tasks = Path(f"/proc/{host.daemon.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def idle_cpu(client, _):
    """Returns the daemon's CPU use, in percent, while an idle program has a device open."""
    idler = client.start_rdma("stdbuf", "-oL", "ibv_asyncwatch")
    idler.until_it_says("async event FD")
    start = cpu_seconds(client)
    time.sleep(2)
    used = cpu_seconds(client) - start
    idler.stop()
    return used / 2 * 100


def busy_cycles(host):
    """Returns the cycles that the workers have spent on work, in the kernel too, but not idle."""
    megahertz = re.search(r"cpu MHz\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())[1]
    seconds = sum(worker["busy_seconds"] for worker in host.report("status")["workers"])
    return seconds * float(megahertz) * 1e6


def cycles(end, per):
    """Fits cycles per "packet" and per "byte" to WRITEs at two MTUs, for the sender's daemon (end
    0) or the receiver's (1)."""
    messages = 8000

    def per_packet(hosts, mtu):
        start = busy_cycles(hosts[end])
        bandwidth("write", f"-n {messages} -m {mtu}")(*hosts)
        return (busy_cycles(hosts[end]) - start) / (messages * 65536 / mtu)

    def measure(*hosts):
        short, long = per_packet(hosts, 1024), per_packet(hosts, 4096)
        per_byte = (long - short) / (4096 - 1024)
        return per_byte if per == "byte" else short - 1024 * per_byte
    return measure


# Other software.

def plain_pair(client, server, server_command, client_command, is_listening=None, env=None):
    serving = server.start(*server_command.split(), env=env)
    serving.until(is_listening or server.is_listening, "listening")
    output = client.run(*client_command.split(), env=env)
    serving.finish()
    return output


def ucx(test, size, count, column, scale=1):
    def measure(client, server):
        output = plain_pair(client, server, "ucx_perftest",
                            f"ucx_perftest {server.ipv4} -t {test} -s {size} -n {count} -f",
                            env={"UCX_TLS": "tcp", "UCX_NET_DEVICES": client.netdev})
        return result_rows(output)[-1][column] * scale
    return measure


def iperf3(client, server):
    output = plain_pair(client, server, "iperf3 -s -1", f"iperf3 -c {server.ipv4} -t 2 -J")
    return json.loads(output)["end"]["sum_received"]["bits_per_second"] / 1e9


def tcp_beside_a_qp(congestion_control, megabits=400):
    """TCP's share of a slow switch port that queues 64 kB and marks nothing."""
    def measure(client, server):
        port = ["dev", "port2", "root"]
        client.switch.run("tc", "qdisc", "add", *port, "tbf", "rate", f"{megabits}mbit",
                          "burst", "4000", "limit", "64000")
        writers = start_endless_traffic(client, server, "ib_write_bw -x 1 -F -D 100 -t 16")
        output = plain_pair(client, server, "iperf3 -s -1",
                            f"iperf3 -c {server.ipv4} -t 4 -J -C {congestion_control}",
                            lambda: ":5201 " in server.run("ss", "-Hltn"))
        for writer in writers:
            writer.stop()
        client.switch.run("tc", "qdisc", "del", *port)
        return json.loads(output)["end"]["sum_received"]["bits_per_second"] / 1e6 / megabits
    return measure


def testpmd(vdev, payload=1024):
    """Sends frames as long as a WRITE's, and counts only the payload that they would carry."""
    def start(host, *options):
        cpu = host.prefix[-1]
        return host.start("stdbuf", "-oL", "dpdk-testpmd", "--no-huge", "-m", "256", "--no-pci",
                          "--no-shconf", "--no-telemetry", "--lcores", f"0@{cpu},1@{cpu}",
                          "--vdev", vdev(host), "--", "--total-num-mbufs", "8192",
                          "--mbuf-size", 2176 if payload <= 1024 else 5120,
                          "--stats-period", "1", *options)

    def measure(client, server):
        def rates():
            return [int(n) for n in re.findall(r"Rx-pps:\s+(\d+)", receiver.output) if int(n)]

        receiver = start(server, "--forward-mode", "rxonly")
        receiver.until_it_says("Port statistics")
        sender = start(client, "--forward-mode", "txonly", "--txpkts", payload + 58,
                       "--eth-peer", f"0,{server.mac}", "--tx-ip", f"{client.ipv4},{server.ipv4}")
        receiver.until(lambda: len(rates()) >= 3, "three samples")
        packets = statistics.mean(rates()[1:3])
        for process in (sender, receiver):
            process.popen.send_signal(signal.SIGINT)
            process.finish(None)
        return packets * payload * 8 / 1e9
    return measure
