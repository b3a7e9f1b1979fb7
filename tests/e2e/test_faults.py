"""Injected faults: the cases of tests/api/fault_test.cc in a private daemon, and the commands."""

import random
import re

import pytest
from scapy.contrib.roce import BTH
from scapy.utils import rdpcap

from tests.harness import gtest
from tests.harness.capture import capturing
from tests.harness.checked_traffic import CONNECTION_LOST, TRANSPORTS, Connection, bystanders
from tests.harness.daemon_tools import (STRANGER, leased_host, loopback_host, start_as, verbsctl,
                                        verbsctl_json)
from tests.harness.lab import NOBODY, inject_fault, serve, wait_for
from tests.harness.stock_tools import pingpong

CASES = [(transport, case) for transport in TRANSPORTS for case in gtest.cases("api-tests")
         if re.match(r"(Roce)?(Faults|FailingCalls)\b", case)
         and (transport == "roce" or not case.startswith("Roce"))]
ONE_WRITE = "--gtest_filter=Checker/Checked.LkeyAsRkey/correct"


@pytest.fixture(scope="module")
def host(shared_lab):
    yield from leased_host(shared_lab)


def write_once(host, *options, status=0):
    return verbsctl(host, "run", *options, "--", gtest.program("api-tests"), ONE_WRITE,
                    status=status)


def faults(host, **options):
    return verbsctl_json(host, "fault", "list", **options)


@pytest.mark.parametrize("transport, case", CASES)
def test_case(host, transport, case):
    env = {"VERBSD_DEVICES": f"{transport}_lo", "VERBSCTL": str(host.lab.verbsctl)}
    gtest.check(host.start_rdma(*gtest.command("api-tests", case), env=env).finish())


def test_add_list_and_clear(host):
    specs = ["drop=5%,seed=7", "delay=2ms,after=1h", "event=qp_fatal"]
    ids = [int(verbsctl(host, "fault", "add", spec)) for spec in specs]
    assert [(row["id"], row["spec"], row["state"]) for row in faults(host)] == [
        *zip(ids, specs, ["active", "scheduled", "armed"])]
    assert re.search(rf"^ *{ids[0]} +0 +active +0 +7 +no +drop=5%,seed=7$",
                     verbsctl(host, "fault", "list"), re.M)
    verbsctl(host, "fault", "clear", ids[1])
    assert f"no fault {ids[1]}" in verbsctl(host, "fault", "clear", ids[1], status=1)
    assert [row["id"] for row in faults(host)] == ids[::2]
    verbsctl(host, "fault", "clear")
    assert faults(host) == []


def test_a_bad_spec_is_refused_before_anything_runs(host):
    for command in (["fault", "add", "dorp=5%"], ["run", "--fault", "dorp=5%", "--", "true"]):
        assert "'dorp': did you mean 'drop'?" in verbsctl(host, *command, status=2)
    assert "the nearest is roce_lo" in verbsctl(host, "fault", "add", "drop=1%,device=roce_l0",
                                                status=1)


def test_a_runs_faults_cover_that_run_alone_and_end_with_it(host):
    run = host.start(host.lab.verbsctl, "run", "--fault", "status=general_err", "--",
                     "sh", "-c", "echo up; exec sleep 600")
    run.until_it_says("up")
    verbsctl(host, "fault", "clear")
    assert [row["of_run"] for row in faults(host)] == [True]
    write_once(host)
    write_once(host, "--fault", "status=general_err", status=1)
    write_once(host, "--fault", "status=general_err,device=iwarp_lo")
    write_once(host, "--fault", "status=general_err", "--", host.lab.verbsctl, "run",
               "--require-traffic", status=1)
    run.kill()
    wait_for(lambda: faults(host) == [], "the fault to go with its run")


def test_a_failed_run_says_how_to_repeat_its_choices(host):
    assert re.search(r"--fault drop=5%,seed=\d+$",
                     verbsctl(host, "run", "--fault", "drop=5%", "--", "false", status=1))
    assert verbsctl(host, "run", "--fault", "drop=5%", "--", "true") == ""


def test_a_users_faults_touch_only_that_user(lab):
    host = loopback_host(lab)
    program = lab.dir / "api-tests"
    program.write_bytes(gtest.program("api-tests").read_bytes())
    program.chmod(0o755)

    def can_write(user):
        run = start_as(host, user, program, ONE_WRITE)
        run.finish(None)
        return run.popen.returncode == 0

    number = verbsctl(host, "fault", "add", "status=general_err", user=NOBODY).strip()
    assert [can_write(user) for user in (NOBODY, STRANGER, [])] == [False, True, True]
    assert (len(faults(host)), faults(host, user=STRANGER)) == (1, [])
    verbsctl(host, "fault", "clear", number, user=STRANGER, status=1)
    for aim in ("user=all", "user=0", "user=nobody"):
        assert "only root" in verbsctl(host, "fault", "add", f"partition,{aim}", user=STRANGER,
                                       status=1)
    verbsctl(host, "fault", "clear", number)
    verbsctl(host, "fault", "add", "partition,qp=0x123")
    assert faults(host, user=STRANGER) == []
    verbsctl(host, "fault", "add", "status=general_err")
    assert [can_write(user) for user in (NOBODY, [])] == [True, False]
    verbsctl(host, "fault", "add", "status=general_err,user=nobody")
    assert [can_write(user) for user in (NOBODY, STRANGER)] == [False, True]


def test_a_user_may_have_only_so_many_faults(host):
    output = verbsctl(host, "run", *["--fault", "drop=1%"] * 65, "--", "true", status=1)
    assert "only 64 faults" in output


@pytest.mark.parametrize("link", ["socket", "af_packet"])
def test_a_corrupted_packet_is_on_the_wire_with_a_wrong_icrc(lab, link):
    switch, client, server = lab.bridged_hosts(link)
    serve([client, server], "--roce-bulk-leg=off")
    hits = inject_fault([client], "corrupt=10%,seed=1")
    path = lab.dir / "corrupted.pcap"
    with capturing(switch, path, selection=f"udp port 4791 and src {client.ipv4}"):
        pingpong(server, client)

    def is_wrong(packet):
        seen = bytes(packet)
        packet[BTH].icrc = None
        return bytes(packet) != seen

    assert sum(map(is_wrong, rdpcap(str(path)))) == hits() > 0
    assert server.counters()["drop_bad_icrc"] == hits()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_faults_at_one_host_reach_both_directions(pair, transport):
    client, server = pair
    spec = "drop=3%,reorder=3%,duplicate=3%,delay=100us,jitter=100us,ecn=3%"
    for direction in ("in", "out"):
        verbsctl(client, "fault", "add", f"{spec},direction={direction}")
    Connection(client, server, transport, 20).finish()
    assert all(row["hits"] > 0 for row in faults(client))
    verbsctl(client, "fault", "clear")


def test_checked_traffic_outlives_faults_that_come_and_go(lab):
    client, server = serve(lab.cabled_hosts(), "--workers=2")
    specs = ["drop=5%", "delay=2ms,jitter=1ms", "reorder=10%,duplicate=10%", "rate=200Mbit",
             "partition,for=20ms", "port=down,nth=5,for=20ms", "ecn=20%,direction=in",
             "delay=5ms,direction=in,for=30ms"]
    rng = random.Random(1)

    def has_delayed(transport):
        return client.counters(f"{transport}_{client.netdev}")["fault_delayed"] > 0

    with bystanders(client, server), bystanders(client, client):
        verbsctl(client, "fault", "add", "delay=1ms")
        wait_for(lambda: all(map(has_delayed, TRANSPORTS)), "the traffic to meet a fault")
        for _ in range(40):
            host = rng.choice([client, server])
            words = ["add", rng.choice(specs)] if rng.random() < 0.7 else ["clear"]
            verbsctl(host, "fault", *words)
        for host in (client, server):
            verbsctl(host, "fault", "clear")


def test_a_long_partition_ends_connections_and_lets_no_new_one_start(lab):
    client, server = serve(lab.cabled_hosts(), "--iwarp-timeout-ms=1000")
    floods = [Connection(client, server, transport).under_way() for transport in TRANSPORTS]
    verbsctl(client, "fault", "add", f"partition,peer={server.ipv4}")
    for flood in floods:
        flood.caller.finish(CONNECTION_LOST)
        flood.kill()
    for transport in TRANSPORTS:
        def lost():
            return client.counters(f"{transport}_{client.netdev}")["fault_partitioned"]

        for ends in ((client, server), (server, client)):
            before = lost()
            attempt = Connection(*ends, transport, 1)
            wait_for(lambda: lost() > before, "the request to be lost")
            assert "under way" not in attempt.caller.output
            attempt.kill()
