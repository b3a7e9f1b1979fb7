"""Checked traffic on both transports for a long while, with loss, churn and random kills."""

import argparse
import collections
import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.harness.checked_traffic import (CONNECTION_LOST, TRANSPORTS, Connection, bystanders,
                                           until_released)
from tests.harness.daemon_tools import kib_of
from tests.harness.lab import Lab, lose_packets, serve, wait_for

AT_ONCE = 4
# Pools and tables fill during the first quarter. After it, memory may grow by this much.
SLACK_KIB = 2048


def one_connection(hosts, dice):
    client, server = dice.choices(hosts, k=2) if dice.random() < 0.2 else dice.sample(hosts, 2)
    transport = dice.choice(TRANSPORTS)
    connection = Connection(client, server, transport, dice.randint(1, 100),
                            dice.choice([server.ipv4, server.ipv6]))
    if dice.random() < 0.7:
        connection.finish()
        return f"{transport} finished"
    time.sleep(dice.random() * 0.1)
    victim, survivor = dice.sample([connection.caller, connection.server], 2)
    # A server that nobody has called is right to wait.
    called = "under way" in connection.caller.output
    victim.popen.kill()
    if called or survivor is connection.caller:
        survivor.finish(None)
    connection.kill()
    for end in (victim, survivor):
        assert end.popen.returncode in (0, CONNECTION_LOST, -9), end.output
    return f"{transport} killed"


def churn(hosts, dice, until):
    outcomes = collections.Counter()
    while time.monotonic() < until:
        outcomes[one_connection(hosts, dice)] += 1
    return outcomes


def holdings(hosts):
    return [(host.descriptors(), host.resources()) for host in hosts]


def soak(lab, minutes, seed):
    switch = lab.switch()
    hosts = [lab.host_on(switch, number, link=link)
             for number, link in enumerate(["socket", "af_packet"], 1)]
    hosts[0].share_pages = True
    for host in hosts:
        host.run("ethtool", "-K", host.netdev, "tso", "off")
    serve(hosts, "--workers", "2")
    dropped = lose_packets(switch, 1, "meta l4proto { tcp, udp }")
    dice = [random.Random(f"{seed}-{slot}") for slot in range(AT_ONCE)]
    outcomes, memory = collections.Counter(), []
    with bystanders(*hosts), ThreadPoolExecutor(AT_ONCE) as pool:
        at_first = holdings(hosts)
        for minute in range(1, minutes + 1):
            until = time.monotonic() + 60
            outcomes = sum(pool.map(lambda own: churn(hosts, own, until), dice), outcomes)
            wait_for(lambda: holdings(hosts) == at_first, "descriptors and objects to go", 60)
            memory.append([kib_of(host, "RssAnon") for host in hosts])
            print(f"minute {minute}: KiB {memory[-1]}, descriptors "
                  f"{[count for count, _ in at_first]}, {dict(sorted(outcomes.items()))}",
                  flush=True)
    until_released(*hosts)
    for host, warm, last in zip(hosts, memory[minutes // 4], memory[-1]):
        assert last <= warm + SLACK_KIB, f"memory grew from {warm} to {last} KiB"
        host.stop_daemon()
    print(f"soak: clean, with {dropped()} packets dropped")


def main():
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with Lab() as lab:
        soak(lab, options.minutes, options.seed)


if __name__ == "__main__":
    main()
