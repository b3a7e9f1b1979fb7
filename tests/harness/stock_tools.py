"""Short runs of rdma-core's programs, which check their own data."""

import json
import subprocess
from itertools import product

from tests.harness import gtest
from tests.harness.lab import (preloading, result_rows, run_pair, run_tool, start_pair,
                               start_server, wait_for)

# Debian 13's cmtime also listens with TCP on its port, on IPv4 alone, and connects QPs that do not
# exist. So it runs on neither IPv6 nor iWARP.
CMTIME_USES_TCP = "socket baseline" in subprocess.getoutput("cmtime -h")


def rping(server, client, address=None, count=5, size=60000):
    common = f"-a {address or server.ipv4} -C {count} -V -S {size}"
    output = run_pair(server, client, f"rping -s {common}", f"rping -c -v {common}")
    assert f"rdma-ping-{count - 1}" in output


def many_connections(server, client, count, most_messages):
    program, rest = gtest.program("many-connections"), f"{server.ipv4} {count} {most_messages}"
    output = run_pair(server, client, f"{program} serve {rest}", f"{program} call {rest}")
    assert output == f"{count} connections\n"


def pingpong(server, client, options=""):
    assert "iters in" in run_tool(server, client, f"ibv_rc_pingpong -g 1 -c -n 20 {options}")


def mckey(sender, receiver, family, group):
    receiving = receiver.start_rdma("mckey", "-m", group, "-b", getattr(receiver, family))
    wait_for(lambda: group in receiver.ip("maddr"), "the kernel to join the group")
    sender.start_rdma("mckey", "-m", group, "-b", getattr(sender, family), "-s").finish()
    assert "return status 0" in receiving.finish()
    wait_for(lambda: group not in receiver.ip("maddr"), "the kernel to leave the group")


def check_every_size(server, client, options):
    """Runs six perftest programs at once."""
    def listening(port):
        ids = json.dumps(server.report("res")) if "-R" in options else server.run("ss", "-Hltn")
        return f":{port}" in ids

    running = []
    tests = product(("write", "read", "send"), ("bw", "lat"))
    for port, (operation, kind) in enumerate(tests, 7100):
        command = f"ib_{operation}_{kind} {options} -F -u 17 -a -n 5 -p {port}"
        running.append(start_pair(server, client, command, f"{command} {server.ipv4}",
                                  lambda: listening(port), preloading("quick-clock")))
    for serving, calling in running:
        sizes = [row[0] for row in result_rows(calling.finish())]
        assert sizes == [2 ** n for n in range(1, 24)], calling.output
        serving.finish()


def start_endless_traffic(client, server, command="ib_write_bw -x 1 -F -D 100"):
    words = command.split()
    serving = start_server(server, *words)
    before = server.counters()["rcvd_pkts"]
    sending = client.start_rdma(*words, server.ipv4)
    sending.until(lambda: server.counters()["rcvd_pkts"] > before + 1000, "traffic")
    return sending, serving
