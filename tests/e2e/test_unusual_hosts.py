"""Kernels, sandboxes and NICs that differ from the usual, each imitated in its one difference."""

import errno
import sys

from tests.harness.daemon_tools import loopback_host, verbsctl
from tests.harness.iwarp import OnIwarp
from tests.harness.lab import Host, preloading, serve
from tests.harness.stock_tools import pingpong, rping

REFUSE = """
import ctypes as c, os, struct, sys
call, error, *command = sys.argv[1:]
allow, fail, unequal = 0x7fff0000, 0x50000, 1
seccomp = c.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = c.c_void_p
rules = c.c_void_p(seccomp.seccomp_init(allow))
number = seccomp.seccomp_syscall_resolve_name(call.encode())
condition = struct.pack("IIQQ", 3, unequal, 0, 0)
assert seccomp.seccomp_rule_add_array(rules, fail | int(error), number, 1, condition) == 0
assert seccomp.seccomp_load(rules) == 0
os.execvp(command[0], command)
"""


def refusing(call, error):
    """Returns a command prefix that makes a system call fail unless its fourth argument is 0."""
    return [sys.executable, "-c", REFUSE, call, error]


def after(script):
    """Returns a command prefix that runs a script. Each of a host's commands has its own /sys."""
    return ["sh", "-ec", f'{script}; exec "$@"', "-"]


def test_a_sandbox_that_describes_no_cpu(lab):
    host = Host(lab)
    host.netdev, host.ipv4 = "lo", "127.0.0.1"
    host.start_daemon(prefix=after("mount -t tmpfs tmpfs /sys/devices/system"))
    pingpong(host, host, "-e")


REUSE_A_RING = """
from pyverbs import enums
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPInitAttr
from pyverbs.wr import SGE, RecvWR
context = Context(name="roce_lo")
pd = PD(context)
for number in range(3):
    cq = CQ(context, 4)
    qp = QP(pd, QPInitAttr(enums.IBV_QPT_UD, scq=cq, rcq=cq), QPAttr())
    qp.post_recv(RecvWR(wr_id=number, num_sge=1, sg=[SGE(0, 0, 0)]))
    qp.modify(QPAttr(enums.IBV_QPS_ERR), enums.IBV_QP_STATE)
    while not (completions := cq.poll(4)[1]):
        pass
    print([completion.wr_id for completion in completions])
    qp.close()
    cq.close()
"""


def test_a_ring_is_empty_when_it_is_used_again_though_no_hole_can_be_punched(lab):
    host = Host(lab)
    host.netdev = "lo"
    host.start_daemon(prefix=refusing("fallocate", errno.EOPNOTSUPP))
    output = host.start_rdma(sys.executable, "-c", REUSE_A_RING).finish(seconds=30)
    assert output.split() == ["[0]", "[1]", "[2]"]


def test_a_kernel_that_forbids_writes_to_proc_self_mem_is_named(lab):
    host = loopback_host(lab)
    host.prefix = refusing("pwrite64", errno.EACCES)
    for output in (verbsctl(host, "doctor", status=1), host.start_rdma("ibv_devinfo").finish()):
        assert "/proc/self/mem cannot be written (Permission denied)" in output
        assert "the kernel or a sandbox forbids it" in output and "mount" not in output


def test_a_nic_that_does_roce_itself_is_named(lab):
    host, _ = lab.cabled_hosts()
    types = "/sys/class/net/wire1/lower_eth0/device/infiniband/mlx5_0/ports/1/gid_attrs/types"
    host.start_daemon(prefix=after(f"mount -t tmpfs tmpfs /sys/class/net; mkdir -p {types}; "
                                   f"echo RoCE v2 >{types}/1"))
    host.daemon.until_it_says("enable_roce value false")
    assert verbsctl(host, "doctor").count("the NIC of wire1 does RoCE itself") == 1
    with open(f"/proc/{host.daemon.pid}/root{types}/1", "w"):
        assert "RoCE itself" not in verbsctl(host, "doctor")


def test_a_dpdk_driver_with_the_habits_of_mlx5_and_ena(lab):
    ours, peer = lab.cabled_hosts(links=("dpdk", "socket"))
    ours.start_daemon(prefix=preloading("picky-driver"))
    serve([peer])
    assert "receive interrupts, TCP checksum offload" in ours.daemon.output
    for address in (peer.ipv4, peer.ipv6):
        rping(OnIwarp(peer), OnIwarp(ours), address)
