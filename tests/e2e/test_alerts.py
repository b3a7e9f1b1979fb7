"""Each shipped alert, fired in a real Prometheus by the failure that it is for.

One Prometheus watches all the cases, which run side by side. Each has daemons of its own."""

import concurrent.futures
import itertools
import json
import re
import signal
import subprocess
import time
import types

import pytest

from tests.harness.applications import ucx_perftest
from tests.harness.checked_traffic import Connection
from tests.harness.daemon_tools import send_datagrams, stuck_worker, tool
from tests.harness.lab import (MIB, ROOT, inject_fault, lose_packets, run_pair, run_tool,
                               start_pair, start_server)
from tests.harness.prometheus import ALERTS, METRICS, Prometheus, instances, query

SHIPPED = re.findall(r"- alert: (\w+)", ALERTS.read_text())
CASES = {}


def case(alert, options="", peer=None, also=()):
    """Registers a function that causes `alert` on its host, whose daemon has the `options`. With
    `peer`, it gets a second host with those options. The failure may `also` raise other alerts."""
    def register(cause):
        CASES[cause.__name__] = types.SimpleNamespace(cause=cause, alert=alert, also=set(also),
                                                      options=options, peer=peer)
        return cause
    return register


def start_daemon(host, options=""):
    host.start_daemon(METRICS, *options.format(name=host.name).split())


def until_firing(prometheus, host, alert):
    prometheus.until(f'last_over_time(ALERTS{{{instances([host])},alertname="{alert}",'
                     'alertstate="firing"}[1d])')


@case("VerbsdDown")
def a_daemon_is_killed(host, **_):
    host.daemon.kill()


@case("VerbsdDown")
def a_target_vanishes(host, prometheus, **_):
    prometheus.remove(host)


@case("VerbsdDown", options=None)
def a_daemon_never_starts(host, prometheus, **_):
    prometheus.add(host, job="monitoring/verbsd")


@case("VerbsdRestarting", also=["VerbsdDown"])
def a_daemon_keeps_restarting(host, prometheus, **_):
    for _ in range(3):
        time.sleep(1)  # The start time is in whole seconds.
        host.daemon.kill()
        start_daemon(host)
        prometheus.until_scraped(host)


@case("VerbsdPortDown", "--netdev=lo")
def a_port_goes_down(host, **_):
    host.ip("link set lo down")


@case("VerbsdDeviceMissing", "--netdev=absent0")
def an_interface_is_missing(**_):
    pass


@case("VerbsdBadConfig", "--config={name}.toml")
def a_bad_file_is_reloaded(host, **_):
    (host.lab.dir / f"{host.name}.toml").write_text("logging.level = 'loud'\n")
    host.daemon.popen.send_signal(signal.SIGHUP)


@case("VerbsdPeersLost", peer="")
def a_roce_peer_stops_answering(host, peer, **_):
    inject_fault([peer], "partition")
    command = "ibv_rc_pingpong -g 1 -e -s 64"
    _, calling = start_pair(peer, host, command, f"{command} {peer.ipv4}")
    assert "retry counter exceeded" in calling.finish(1)


def fail_to_connect(host, peer, transport):
    host.start_rdma("rping", "-c", "-C1", "-a", peer.ipv4,
                    env={"VERBSD_DEVICES": f"{transport}_{host.netdev}"}).finish(None)


@case("VerbsdConnectionsFailing", peer="")
def nobody_listens_on_roce(host, peer, **_):
    fail_to_connect(host, peer, "roce")


@case("VerbsdConnectionsFailing", peer="")
def nobody_listens_on_iwarp(host, peer, **_):
    fail_to_connect(host, peer, "iwarp")


@case("VerbsdQpsStalled", peer="")
def a_qp_with_no_timeout_meets_silence(host, peer, **_):
    inject_fault([peer], "partition")
    command = "ib_read_lat -x 1 -F -e -u 0"
    start_pair(peer, host, command, f"{command} {peer.ipv4}")


def write(host, peer, options):
    run_tool(peer, host, f"ib_write_bw -x 1 -F -u 17 {options}")


@case("VerbsdRetransmitting", peer="")
def the_bulk_leg_loses_packets(host, peer, **_):
    inject_fault([host], "drop=10%")
    write(host, peer, "-s 65536 -n 300")


@case("VerbsdRetransmitting", "--roce-bulk-leg=off", peer="")
def standard_rc_loses_packets(host, peer, **_):
    inject_fault([host], "drop=10%")
    write(host, peer, "-s 65536 -n 30")


@case("VerbsdRetransmitting", peer="")
def tcp_loses_segments(host, peer, switch, **_):
    # The switch would drop each GSO burst as a whole.
    host.ip(f"link set {host.netdev} gso_max_segs 1")
    # Random loss could hit one segment so often that its QP stalls.
    lose_packets(switch, 100, f"ip saddr {host.ipv4} ip daddr {peer.ipv4} ip length > 1000 "
                 "numgen inc mod 8 == 0")
    # TCP spends most of its time in timeouts, which several connections can do at once.
    for connection in [Connection(host, peer, "iwarp", rounds=40) for _ in range(6)]:
        connection.finish()


@case("VerbsdMissingPackets", peer="")
def uc_loses_parts_of_messages(host, peer, **_):
    inject_fault([peer], "drop=5%")
    write(peer, host, "-c UC -s 65536 -n 15")


@case("VerbsdMissingPackets", peer="")
def uc_loses_whole_messages(host, peer, **_):
    inject_fault([peer], "drop=25%")
    write(peer, host, "-c UC -s 64 -n 1500")


@case("VerbsdDropping", peer="")
def datagrams_have_the_wrong_qkey(host, peer, **_):
    start_server(host, "ibv_ud_pingpong", "-g1", "-e", "-s64")
    send_datagrams(peer, 1, f"::ffff:{host.ipv4}", qp=1, count=200)


@case("VerbsdCorruptData", peer="")
def a_packet_is_corrupted(host, peer, **_):
    inject_fault([peer], "corrupt=100%,nth=1")
    run_tool(host, peer, "ibv_rc_pingpong -g 1 -e -n 5")


@case("VerbsdOverrun", "--workers=2")
def a_worker_is_stuck(host, **_):
    with stuck_worker(host.daemon.pid, 1):
        send_datagrams(host, 1, f"::ffff:{host.ipv4}", qp=3, count=10000)


@case("VerbsdWorkerSaturated")
def a_worker_never_runs_out_of_work(host, prometheus, **_):
    # The queue is long, so it does not empty while the program waits for a processor.
    command = f"ib_read_bw -x 1 -F -e -u 0 -s {8 * MIB} -t 2000 -Q 1 -n 1000000"
    ends = start_pair(host, host, command, f"{command} {host.ipv4}")
    try:
        until_firing(prometheus, host, "VerbsdWorkerSaturated")
    finally:
        for end in reversed(ends):
            end.stop()


@case("VerbsdNearLimit", "--set=limits.overall.qps=1")
def a_program_has_the_last_qp(host, **_):
    host.start_rdma("ibv_rc_pingpong", "-g1", "-e")


@case("VerbsdRefusing", "--set=limits.per_user.qps=0")
def a_limit_refuses_a_program(host, **_):
    host.start_rdma("ibv_rc_pingpong", "-g1", "-e").finish(1)


@case(None, peer="")
def healthy(host, peer, **_):
    for operation in ("write", "read", "send"):
        run_tool(peer, host, f"ib_{operation}_bw -x 1 -F -n 100")
    for transport in ("roce", "iwarp"):
        rping = (f"env VERBSD_DEVICES={transport}_{host.netdev},{transport}_{peer.netdev} "
                 f"rping -a {peer.ipv4} -C 20 -S 60000")
        run_pair(peer, host, f"{rping} -s", f"{rping} -c")
    ucx_perftest([peer, host], "tag_bw", 65536, count=100)


@case(None, peer="")
def a_receiver_is_slow(host, peer, **_):
    run_tool(peer, host, "ib_send_bw -x 1 -F -e -r 2 -s 16384 -n 100")
    sent = host.counters()
    assert sent["retransmitted_pkts"] > max(100, 0.05 * sent["sent_pkts"])


def hurried(rules):
    """Shortens each `for`, and the one range that a short failure cannot fill. The other ranges
    keep their length, so that a failure stays in them however late the rules run."""
    rules = re.sub(r"for: (\d+)m", lambda found: f"for: {20 * int(found[1])}ms", rules)
    return rules.replace("busy_seconds_total[5m]", "busy_seconds_total[4s]")


@pytest.fixture(scope="module")
def outcome(shared_lab):
    """Causes every failure. Gives the Prometheus, and each case's hosts and future."""
    switch, numbers, served = shared_lab.switch(), itertools.count(1), {}
    rules = shared_lab.dir / "alerts.yml"
    rules.write_text(hurried(ALERTS.read_text()))

    def new_host(options):
        host = shared_lab.host_on(switch, next(numbers))
        if options is not None:
            (shared_lab.dir / f"{host.name}.toml").touch()
            served[host] = options
        return host

    hosts = {name: {"host": new_host(wanted.options)}
             | ({} if wanted.peer is None else {"peer": new_host(wanted.peer)})
             for name, wanted in CASES.items()}
    prometheus = Prometheus(new_host(None), served, rules)
    with concurrent.futures.ThreadPoolExecutor(len(served)) as pool:
        list(pool.map(start_daemon, served, served.values()))
        prometheus.until_scraped(*served)
        futures = {name: pool.submit(wanted.cause, switch=switch, prometheus=prometheus,
                                     **hosts[name]) for name, wanted in CASES.items()}
        concurrent.futures.wait(futures.values())
        # An alert that should not be there has then had its chance.
        prometheus.until_scraped(*(own["host"] for name, own in hosts.items()
                                   if CASES[name].alert != "VerbsdDown"))
        prometheus.until_evaluated()
        yield prometheus, hosts, futures
        # A daemon with an endpoint takes a second to stop.
        list(pool.map(lambda host: host.stop_daemon(), served))


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].alert])
def test_a_failure_fires_its_alert_and_no_other(outcome, name):
    prometheus, hosts, futures = outcome
    futures[name].result()
    host, wanted = hosts[name]["host"], CASES[name]
    until_firing(prometheus, host, wanted.alert)
    assert prometheus.alerts_ever(host) <= {wanted.alert} | wanted.also


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name].alert])
def test_traffic_on_a_sound_network_raises_no_alert(outcome, name):
    prometheus, hosts, futures = outcome
    futures[name].result()
    prometheus.assert_no_alerts(*hosts[name].values())


@pytest.mark.parametrize("name", ["the_bulk_leg_loses_packets", "standard_rc_loses_packets",
                                  "tcp_loses_segments", "uc_loses_parts_of_messages",
                                  "a_receiver_is_slow"])
def test_the_dashboard_shows_the_loss_that_the_alerts_see(outcome, name):
    prometheus, hosts, _ = outcome
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    (loss,) = (panel["targets"] for panel in panels if panel["title"] == "Loss")
    figures = (" or ".join(f"({target['expr']})" for target in loss)
               .replace("$instance", hosts[name]["host"].name).replace("$device", ".*")
               .replace("$__rate_interval", "5m"))
    assert bool(query(prometheus.host, f"({figures}) > 0.05")) == bool(CASES[name].alert)


def test_every_shipped_alert_has_a_case():
    assert {wanted.alert for wanted in CASES.values()} - {None} == set(SHIPPED)


def test_each_alert_waits_for_as_long_as_it_should():
    tests = ALERTS.with_name("alerts_test.yml")
    subprocess.run([tool("promtool"), "test", "rules", tests], check=True)
    assert set(re.findall(r"alertname: (\w+)", tests.read_text())) == set(SHIPPED)
