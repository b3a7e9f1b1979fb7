"""Kernels, sandboxes and NICs that differ from the usual, each imitated in its one difference."""

import errno
import sys

from tests.harness.lab import Host
from tests.harness.stock_tools import pingpong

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
