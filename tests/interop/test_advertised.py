"""Every limit that ibv_query_device reports can be reached, with the default settings."""

import re

import pytest

from tests.harness import gtest

# iWARP has no datagrams, and the slow tests of a million keys do not involve the transport.
CASES = [(transport, case) for transport in ("roce", "iwarp") for case in gtest.cases("api-tests")
         if case.startswith("Advertised.")
         and (transport == "roce" or not re.search("Datagram|Mrs|Mws", case))]


@pytest.mark.parametrize("transport, case", CASES)
def test_an_advertised_limit_can_be_reached(lab, transport, case):
    host = lab.cabled_hosts()[0]
    host.start_daemon()
    program = host.start_rdma(*gtest.command("api-tests", case),
                              env={"VERBSD_DEVICES": f"{transport}_{host.netdev}"})
    gtest.check(program.finish(seconds=600))
