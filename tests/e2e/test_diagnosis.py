"""Ordinary failures, each caused in a lab of its own. The log and `verbsctl doctor` of both hosts
must name the right cause, and no other."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.harness import gtest
from tests.harness.lab import ROOT, Host, Lab

PRELUDE = """
on() { host=$1; shift; verbsctl lab exec $host -- "$@"; }
iwarp() { host=$1; shift; verbsctl lab exec $host --device iwarp_eth0 -- "$@"; }
wait_until() { until "$@"; do sleep 0.05; done; }
shows() { host=$1 text=$2; shift 2; on $host verbsctl "$@" | grep -q "$text"; }
listening() { wait_until shows 2 LISTEN res cm_id; }
# The arguments are the options of one-qp on each host. Both post their requests at `go`.
connect() {
    for n in 1 2; do
        on $n $ONE_QP $TMPDIR/$n $TMPDIR/$((3 - n)) $1 >$TMPDIR/said$n &
        shift
    done
    for n in 1 2; do wait_until grep -qs connected $TMPDIR/said$n; done
}
go() { touch $TMPDIR/go; }
firewall() {
    on $1 nft "add table inet t; add chain inet t $2 { type filter hook $2 priority 0; };
               add rule inet t $2 $3"
}
small_hop() {
    for n in 1 2; do
        on $n ip link set eth0 mtu 9000
        on $n ethtool -K eth0 tx-udp-segmentation off gso off tso off >/dev/null
        wait_until shows $n 'up  *4096' status
    done
    ip link set port1 mtu 9000
}
pid_of() { on $1 verbsctl $2 --json | sed -n 's/.*"pid": \\([0-9]*\\).*/\\1/p' | head -1; }
stop_daemon() {
    kill $(pid_of 2 status)
    wait_until test ! -e $LAB/host2/control.sock
}
LAB=/run/verbsd-lab
TMPDIR=$LAB/tmp
"""
# The failure has been caused. This shows the logs until standard input ends, and then doctor.
EPILOGUE = """
for n in 1 2; do tail -n +1 -f -s 0.05 $LAB/host$n/verbsd.log | sed -u "s/^/log $n: /" & done
read -r _ || true
for n in 1 2; do
    [ -e $LAB/host$n/control.sock ] || continue
    echo "doctor $n:$(on $n verbsctl doctor --json | tr -d '\\n')"
done
"""
WRITE, READ = "opcode=0", "opcode=4"
RPING_CLIENT = "rping -c -a 192.0.2.2 -C 1"
RPING_SERVER = "rping -s -a 192.0.2.2 -C 1"
NO_ICMP = "firewall 2 input 'udp dport 33434 drop'"


class Case(NamedTuple):
    script: str
    client: str  # The causes that each host must name.
    server: str = ""
    says: str = ""  # This must be in the two logs.
    may_add: str = ""  # A true cause that is named or not, depending on timing.
    options: tuple = ()


CASES = {
    "a hop with a smaller MTU": Case(
        f"small_hop; connect '{WRITE} size=8192 count=4' ''; go", "path-mtu",
        says=r"pid \d+ \(one-qp\): QP 0x\w+ to 192.0.2.2 QP 0x\w+: RETRY_EXC_ERR .*doctor --peer "
             "192.0.2.2"),
    "the same, for a READ": Case(
        f"small_hop; connect '{READ} size=8192 count=1' ''; go", "path-mtu"),
    "the same, with no ICMP to measure by": Case(
        f"small_hop; {NO_ICMP}; connect 'first_size=8 size=4096 count=2' ''; go", "path-mtu"),
    "the same, with no evidence either way": Case(
        f"small_hop; {NO_ICMP}; connect 'size=4096 count=1' ''; go", "unanswered"),
    "an interface whose MTU shrinks": Case(
        "connect 'size=1024 count=1' ''; on 1 ip link set eth0 mtu 1000; "
        "wait_until shows 1 'up  *512' status; go", "path-mtu unsent"),
    "a daemon that has stopped": Case("connect count=1 ''; stop_daemon; go", "no-daemon"),
    "a connection to a host with no daemon": Case(
        f"stop_daemon; on 1 {RPING_CLIENT} &", "no-daemon",
        says=r"pid \d+ \(rping\): rdma_connect to 192.0.2.2:7174: no answer for 3 s"),
    "a firewall that drops the answers": Case(
        "connect 'count=1 timeout=16' ''; firewall 1 input 'udp dport 4791 drop'; go",
        "firewall", "one-way"),
    "a one-way firewall between two senders": Case(
        "connect 'count=1 timeout=16' 'count=1 timeout=16'; "
        "firewall 2 input 'udp dport 4791 drop'; go", "one-way", "firewall"),
    "a one-way firewall and a connection": Case(
        f"firewall 1 input 'udp dport 4791 drop'; on 2 {RPING_SERVER} & listening; "
        f"on 1 {RPING_CLIENT} &", "firewall", "one-way",
        says=r"\(rping\): a connection from 192.0.2.1:\d+ to port 7174"),
    "a firewall that rejects": Case(
        "connect count=1 ''; "
        "firewall 2 input 'udp dport 4791 reject with icmpx admin-prohibited'; go", "firewall",
        says="prohibited"),
    "the host's own firewall": Case(
        "connect count=1 ''; firewall 1 output 'udp dport 4791 drop'; go", "firewall unsent",
        says="this host's own firewall"),
    "a host that is unplugged": Case(
        "connect count=1 ''; ip link set port2 nomaster; go", "host-down"),
    "an address that no host has": Case("on 1 rping -c -a 192.0.2.9 &", "host-down"),
    "a port that is down": Case(
        "connect count=1 ''; ip link set port1 down; wait_until shows 1 'roce.* down' status; go",
        "port-down unsent"),
    "a peer that has exited": Case(
        "connect 'size=4096 count=4 timeout=16' ''; kill $(pid_of 2 'res qp'); "
        "wait_until shows 2 'qp: 0' res qp; go", "peer-qp", "stray-packets",
        says=r"dropped \d+ packets from 192.0.2.1 for QP 0x\w+: drop_unknown_qp"),
    "a wrong QP number": Case(
        "connect 'count=1 timeout=16 wrong_qp=256' ''; go", "peer-qp", "stray-packets"),
    "a wrong PSN": Case("connect 'count=1 wrong_psn=500' ''; go", "wrong-psn"),
    "a silent peer, and no ACK timeout": Case(
        "connect 'count=1 timeout=0' ''; ip link set port2 nomaster; go", "host-down",
        says="has been stalled for"),
    "a receiver that posts nothing": Case(
        "connect count=1 receives=0; go", "no-receives", "no-receives", says="stalled .* RNR"),
    "the same, with a limit on retries": Case(
        "connect 'count=1 rnr_retry=2' receives=0; go", "no-receives", says="RNR_RETRY_EXC_ERR"),
    "the same, for datagrams": Case(
        "connect 'ud=1 count=3' 'ud=1 receives=0'; go", "", "no-receives",
        says=r"\(one-qp\): dropped \d packets? from 192.0.2.1"),
    "a wrong Q_Key": Case(
        "connect 'ud=1 count=3 wrong_qkey=1' ud=1; go", "", "stray-packets", says="Q_Key"),
    "a wrong rkey": Case(f"connect '{WRITE} count=1 wrong_rkey=256' ''; go", "access", "access"),
    "a receive that is too short": Case(
        "connect 'count=1 size=100' receive_size=10; go", "invalid-request", "misuse",
        says=r"the peer's receive is shorter than the SEND: "),
    "an injected partition": Case(
        "connect count=1 ''; on 1 verbsctl fault add partition; go", "injected"),
    "a partition that the peer has injected": Case(
        "connect 'count=1 timeout=16' 'count=1 timeout=16'; "
        "on 2 verbsctl fault add partition,direction=in; go", "one-way", "injected"),
    "heavy loss": Case(
        f"connect '{WRITE} size=8192 count=20000 timeout=17' ''; "
        "on 1 verbsctl fault add drop=15%,seed=1,direction=out; go", "loss",
        says=r"has retransmitted \d+ of its last \d+ packets"),
    "corrupted packets": Case(
        f"connect '{WRITE} count=1' ''; on 1 verbsctl fault add corrupt=100%,nth=1; go", "",
        "corruption", says="dropped 1 packet from 192.0.2.1: drop_bad_icrc"),
    "no listener": Case(
        f"on 1 {RPING_CLIENT} &", "no-listener", "no-listener",
        says="a connection from 192.0.2.1 to port 7174"),
    "a listener on the other transport": Case(
        f"iwarp 2 {RPING_SERVER} & listening; on 1 {RPING_CLIENT} &", "no-listener",
        "incompatible"),
    "no listener, on iWARP": Case(f"iwarp 1 {RPING_CLIENT} &", "no-listener"),
    "a firewall, on iWARP": Case(
        f"firewall 2 input 'tcp dport 7174 drop'; iwarp 2 {RPING_SERVER} & listening; "
        f"iwarp 1 {RPING_CLIENT} &", "firewall"),
    "a firewall that rejects, on iWARP": Case(
        "firewall 2 input 'meta l4proto tcp reject with icmpx admin-prohibited'; "
        f"iwarp 1 {RPING_CLIENT} &", "firewall", says="prohibited"),
    "a server that does not accept, behind a firewall that lets only its port in": Case(
        f"firewall 2 input 'tcp dport != 7174 drop'; iwarp 2 {RPING_SERVER} & listening; "
        f"kill -STOP $(pid_of 2 'res cm_id'); iwarp 1 timeout 4 {RPING_CLIENT} &", "not-accepted"),
    "a client that gives up before its daemon would": Case(
        f"stop_daemon; on 1 timeout 2 {RPING_CLIENT} &", "no-daemon", says="given up"),
    "a small hop that a short message meets first": Case(
        "small_hop; connect 'count=1 timeout=13 wrong_qp=256' ''; rm $TMPDIR/[12] $TMPDIR/said?; "
        "connect 'count=1 size=4096 timeout=14' ''; go", "peer-qp path-mtu",
        may_add="stray-packets"),
    "a hop with a smaller MTU, on iWARP": Case(
        f"small_hop; iwarp 2 {RPING_SERVER} -S 20000 & listening; "
        f"iwarp 1 {RPING_CLIENT} -S 20000 &", "path-mtu", "path-mtu"),
    "a receiver that posts nothing, on iWARP": Case(
        "iwarp 2 $CM_PEER serve 192.0.2.2 & listening; iwarp 1 $CM_PEER no-receive 192.0.2.2 &",
        "no-receives", "no-receives"),
    "a host that is unplugged, on iWARP": Case(
        "iwarp 2 rping -s -a 192.0.2.2 & listening; iwarp 1 rping -c -a 192.0.2.2 & "
        "wait_until shows 2 rdma_recvs counters iwarp_eth0 --nonzero; ip link set port2 nomaster",
        "host-down", "host-down", options=("--set", "iwarp.timeout=2s")),
    "a client that does not speak MPA": Case(
        f"iwarp 2 {RPING_SERVER} & listening; curl -s --noproxy '*' 192.0.2.2:7174 &", "",
        "incompatible", says="does not speak MPA"),
}


def logged_causes(output, host):
    return set(re.findall(rf"^log {host}: .* warning: .* \[([a-z-]+)\]", output, re.M))


def cause_failure(installed, case):
    """Returns what the lab has printed, once each host has named as many causes as it should."""
    with Lab(installed) as lab:
        running = Host(lab).start(
            lab.verbsctl, "lab", "--hosts", 2, *case.options, "--", "sh", "-ec",
            PRELUDE + case.script + EPILOGUE, stdin=subprocess.PIPE,
            env={"ONE_QP": str(gtest.program("one-qp")), "CM_PEER": str(gtest.program("cm-peer"))})
        try:
            running.until(lambda: all(
                len(logged_causes(running.output, host) - {case.may_add}) >= len(causes.split())
                for host, causes in ((1, case.client), (2, case.server))), "the causes")
        except AssertionError as error:
            raise AssertionError(running.output) from error
        running.popen.stdin.close()
        return running.finish(None)


@pytest.fixture(scope="module")
def outputs(installed, request):
    """The labs spend their time waiting, so several run at once."""
    chosen = [item.callspec.params["failure"] for item in request.session.items
              if item.originalname == "test_the_right_cause_is_named"]
    with ThreadPoolExecutor(8) as pool:
        yield {name: pool.submit(cause_failure, installed, CASES[name]) for name in chosen}


@pytest.mark.parametrize("failure", CASES)
def test_the_right_cause_is_named(outputs, failure):
    case, output = CASES[failure], outputs[failure].result()
    assert re.search(case.says, output), output
    for host, causes in ((1, case.client), (2, case.server)):
        named = [logged_causes(output, host)]
        if report := re.search(rf"^doctor {host}:(.*)", output, re.M):
            named.append({row["cause"] for row in json.loads(report[1])} - {""})
        else:
            assert "stop_daemon" in case.script, output
        for each in named:
            assert each - {case.may_add} == set(causes.split()), output


def test_the_manual_explains_every_cause():
    names = re.findall(r'{"([a-z-]+)",', (ROOT / "datapath/incident/causes.cc").read_text())
    rows = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(names) > 30 and set(names) == set(rows)
