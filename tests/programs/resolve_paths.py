"""resolve_paths.py DEVICE GID-INDEX (rtr|ah)=GID...

Takes a QP to RTR, or makes an address handle, for each GID at once. Prints each errno's name."""

import errno
import ipaddress
import os
import sys

from pyverbs import enums
from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPInitAttr


def resolve(verb, destination):
    context = Context(name=device)
    pd, cq = PD(context), CQ(context, 1)
    route = GlobalRoute(dgid=GID(ipaddress.ip_address(destination).packed.hex(":", 2)),
                        sgid_index=int(gid_index))
    attributes = QPAttr()
    attributes.ah_attr = AHAttr(is_global=1, gr=route)
    try:
        if verb == "ah":
            AH(pd, attr=AHAttr(is_global=1, gr=route))
        else:
            QP(pd, QPInitAttr(enums.IBV_QPT_RC, scq=cq, rcq=cq)).to_rtr(attributes)
    except PyverbsRDMAError as failure:
        return errno.errorcode[failure.error_code]
    return "OK"


device, gid_index, *requests = sys.argv[1:]
for request in requests:
    if os.fork() == 0:
        os.write(1, f"{request} {resolve(*request.split('='))}\n".encode())
        os._exit(0)
for _ in requests:
    os.wait()
