"""Checked traffic on both transports for a long while, with loss, churn and random kills."""

import argparse
import collections
import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.harness.checked_traffic import CONNECTION_LOST, TRANSPORTS, Connection, bystanders
from tests.harness.heap import check_flat, counting_heap, memory_kib
from tests.harness.lab import Lab, inject_fault, lose_packets, until_released, wait_for

CONCURRENCY = 4
ROUNDS = 20


def one_connection(hosts, rng):
    client, server = rng.choices(hosts, k=2) if rng.random() < 0.2 else rng.sample(hosts, 2)
    transport = rng.choice(TRANSPORTS)
    connection = Connection(client, server, transport, rng.randint(1, 100),
                            rng.choice([server.ipv4, server.ipv6]))
    if rng.random() < 0.7:
        connection.finish()
        return f"{transport} finished"
    time.sleep(rng.random() * 0.1)
    victim, survivor = rng.sample([connection.caller, connection.server], 2)
    # A server that has had no connection yet would wait for ever.
    called = "under way" in connection.caller.output
    victim.popen.kill()
    if called or survivor is connection.caller:
        survivor.finish(None)
    connection.kill()
    for end in (victim, survivor):
        assert end.popen.returncode in (0, CONNECTION_LOST, -9), end.output
    return f"{transport} killed"


def churn(hosts, rng, until):
    outcomes = collections.Counter()
    while time.monotonic() < until:
        outcomes[one_connection(hosts, rng)] += 1
    return outcomes


def usage(hosts):
    return [(host.descriptors(), host.resources()) for host in hosts]


def soak(lab, minutes, seed):
    switch = lab.switch()
    hosts = [lab.host_on(switch, number, link=link)
             for number, link in enumerate(["socket", "af_packet"], 1)]
    hosts[0].share_pages = True
    for host in hosts:
        host.run("ethtool", "-K", host.netdev, "tso", "off")
        host.start_daemon("--workers", "2", prefix=counting_heap(host))
        host.until_port_is("up")
    # The second host loses its packets to an injected fault, and the first on the wire.
    dropped = lose_packets(switch, 1, f"meta l4proto {{ tcp, udp }} ether saddr {hosts[0].mac}")
    hits = inject_fault(hosts[1:], "drop=1%,reorder=0.1%,duplicate=0.1%")
    rng = [random.Random(f"{seed}-{slot}") for slot in range(CONCURRENCY)]
    outcomes, memory = collections.Counter(), []
    with bystanders(*hosts), ThreadPoolExecutor(CONCURRENCY) as pool:
        at_first = usage(hosts)
        for number in range(1, ROUNDS + 1):
            until = time.monotonic() + 60 * minutes / ROUNDS
            outcomes = sum(pool.map(lambda own: churn(hosts, own, until), rng), outcomes)
            wait_for(lambda: usage(hosts) == at_first, "descriptors and objects to go", 60)
            memory.append([memory_kib(host) for host in hosts])
            print(f"round {number}: heap and resident KiB {memory[-1]}, descriptors "
                  f"{[count for count, _ in at_first]}, {dict(sorted(outcomes.items()))}",
                  flush=True)
    until_released(*hosts)
    faults = hits()
    for host, samples in zip(hosts, zip(*memory)):
        check_flat(samples)
        host.stop_daemon()
    print(f"soak: clean, with {dropped()} packets dropped and {faults} faults injected")


def main():
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with Lab() as lab:
        soak(lab, options.minutes, options.seed)


if __name__ == "__main__":
    main()
