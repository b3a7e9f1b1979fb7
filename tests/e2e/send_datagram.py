"""send_datagram.py DEVICE GID-INDEX GID [count=N] [FIELD=N]...

Sends empty UD messages, with the fields of ibv_global_route as given."""

import ipaddress
import sys

from pyverbs import enums
from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPInitAttr
from pyverbs.wr import SGE, SendWR


def main(device, gid_index, destination, *settings):
    route = {name: int(value) for name, value in (word.split("=") for word in settings)}
    count = route.pop("count", 1)
    context = Context(name=device)
    pd, cq = PD(context), CQ(context, 1)
    qp = QP(pd, QPInitAttr(qp_type=enums.IBV_QPT_UD, scq=cq, rcq=cq), QPAttr())
    gid = GID(ipaddress.ip_address(destination).exploded)
    ah = AH(pd, attr=AHAttr(is_global=1,
                            gr=GlobalRoute(dgid=gid, sgid_index=int(gid_index), **route)))
    request = SendWR(num_sge=1, sg=[SGE(0, 0, 0)])
    request.set_wr_ud(ah, 0x1234, 1)
    for _ in range(count):
        qp.post_send(request)
        while not (completions := cq.poll()[1]):
            pass
        assert completions[0].status == enums.IBV_WC_SUCCESS


if __name__ == "__main__":
    main(*sys.argv[1:])
