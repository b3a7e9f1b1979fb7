"""send_datagrams.py DEVICE GID-INDEX GID... [count=N] [qp=N] [forget=1] [FIELD=N]...

Sends empty UD messages to each GID, with the fields of ibv_global_route as given. `forget`
removes the permanent neighbours once the address handles have been made."""

import ipaddress
import subprocess
import sys

from pyverbs import enums
from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

device, gid_index, *words = sys.argv[1:]
route = {name: int(value) for name, value in (word.split("=") for word in words if "=" in word)}
count, number, forget = route.pop("count", 1), route.pop("qp", 0x1234), route.pop("forget", 0)
context = Context(name=device)
pd, cq = PD(context), CQ(context, count)
qp = QP(pd, QPInitAttr(enums.IBV_QPT_UD, scq=cq, rcq=cq, cap=QPCap(max_send_wr=count)), QPAttr())
gids = [GID(ipaddress.ip_address(word).packed.hex(":", 2)) for word in words if "=" not in word]
handles = [AH(pd, attr=AHAttr(is_global=1,
                              gr=GlobalRoute(dgid=gid, sgid_index=int(gid_index), **route)))
           for gid in gids]
if forget:
    subprocess.run("ip neigh flush to 0/0 nud permanent".split(), check=True)
for ah in handles:
    request = SendWR(num_sge=1, sg=[SGE(0, 0, 0)])
    request.set_wr_ud(ah, number, 1)
    for _ in range(count):
        qp.post_send(request)
    statuses = []
    while len(statuses) < count:
        statuses += [completion.status for completion in cq.poll(count)[1]]
    assert set(statuses) == {enums.IBV_WC_SUCCESS}
