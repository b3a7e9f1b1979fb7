"""The checks that every other test relies on can fail."""

import pytest

from tests.e2e.stock_tools import rping
from tests.iwarp import OnIwarp
from tests.lab import Lab, run_pair, serve


@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_wrong_data_that_only_the_server_reports(installed, kind):
    """Without -c, the client does not send what its server expects. ibv_srq_pingpong does."""
    command = f"ibv_{kind}_pingpong -g 1 -n 20"
    with pytest.raises(AssertionError, match="said:\ninvalid data in page"), Lab(installed) as lab:
        client, server = serve(lab.cabled_hosts())
        run_pair(server, client, f"{command} -c", f"{command} {server.ipv4}")


def test_a_byte_that_changes_on_the_way(installed):
    with pytest.raises(AssertionError, match="data mismatch!"), Lab(installed) as lab:
        client, server = serve(lab.cabled_hosts(), "--iwarp-crc=off")
        client.run("nft", "add table ip spoil; "
                   "add chain ip spoil output { type filter hook output priority 0; }; "
                   "add rule ip spoil output ip length > 600 @th,4000,8 set 0x21")
        rping(OnIwarp(server), OnIwarp(client), size=1000)
