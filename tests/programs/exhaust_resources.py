"""Creates many of each kind of resource named, and prints how many it held and the errno that
stopped it. It holds the last kind until its standard input ends."""

import argparse
import gc
import json
import sys

from pyverbs.addr import AH, AHAttr, GlobalRoute
from pyverbs.cmid import CMID, CMEventChannel
from pyverbs.cq import CQ, CompChannel
from pyverbs.device import Context
from pyverbs.mr import MR, MW
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPInitAttr
from pyverbs.srq import SRQ, SrqAttr, SrqInitAttr

parser = argparse.ArgumentParser()
parser.add_argument("--most", type=int, default=20)
parser.add_argument("kinds", nargs="+")
arguments = parser.parse_args()

context = Context(name="roce_lo")
pd, cq, events = PD(context), CQ(context, 1), CMEventChannel()
route = GlobalRoute(dgid=context.query_gid(1, 1), sgid_index=1)
MAKERS = {
    "contexts": lambda: Context(name="roce_lo"),
    "pds": lambda: PD(context),
    "ahs": lambda: AH(pd, attr=AHAttr(gr=route, is_global=1)),
    "mrs": lambda: MR(pd, 64, 0),
    "mws": lambda: MW(pd, 1),
    "channels": lambda: CompChannel(context),
    "cqs": lambda: CQ(context, 1),
    "srqs": lambda: SRQ(pd, SrqInitAttr(SrqAttr())),
    "qps": lambda: QP(pd, QPInitAttr(scq=cq, rcq=cq)),
    "cm_channels": CMEventChannel,
    "cm_ids": lambda: CMID(creator=events),
    "ring_memory": lambda: CQ(context, 1 << 14),
}

results, held = {}, []
for kind in arguments.kinds:
    for one in held:
        one.close()
    held, error = [], 0
    gc.collect()
    try:
        while len(held) < arguments.most:
            held.append(MAKERS[kind]())
    except PyverbsRDMAError as failure:
        error = failure.error_code
    results[kind] = [len(held) + (kind in ("contexts", "pds", "cqs")), error]
print(json.dumps(results))
sys.stdin.read()
