"""Sends COUNT datagrams to QP number QPN of this host: send_datagrams.py QPN COUNT."""

import sys

from pyverbs.addr import AH, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.enums import IBV_QPT_UD
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

number, count = map(int, sys.argv[1:])
context = Context(name="roce_lo")
pd, cq = PD(context), CQ(context, count)
qp = QP(pd, QPInitAttr(IBV_QPT_UD, scq=cq, rcq=cq, cap=QPCap(max_send_wr=count)), QPAttr())
address = AH(pd, attr=AHAttr(gr=GlobalRoute(dgid=context.query_gid(1, 1), sgid_index=1),
                             is_global=1))
region = MR(pd, 8, 0)
request = SendWR(num_sge=1, sg=[SGE(region.buf, 8, region.lkey)])
request.set_wr_ud(address, number, 0)
for _ in range(count):
    qp.post_send(request)
while count:
    count -= cq.poll(count)[0]
