"""What perftest, and programs that choose as it does, make of the devices."""

import pytest

from tests.harness.applications import ends_on, expect_traffic
from tests.harness.lab import result_rows, run_tool, start_pair


@pytest.mark.parametrize("transport, options", [("roce", "-x 1"), ("iwarp", "-R")])
def test_perftest_sends_inline(pair, transport, options):
    output = run_tool(*ends_on(transport, pair), f"ib_send_lat {options} -F -n 20 -s 200 -I 200")
    assert "Max inline data : 200[B]" in output and "not recognized" not in output
    assert len(result_rows(output)) == 1


def test_the_log_gives_a_group_that_works_in_place_of_perftests_own(pair):
    client, server = pair
    command = "ib_send_bw -c UD -g -F -n 20"
    for end in start_pair(server, client, command, f"{command} {server.ipv4}"):
        assert "Incompatibility issue with GID types" in end.finish(1)
    server.daemon.until_it_says("interface-local")
    remedy = server.daemon.output.split("interface-local")[1].split("`")[1]
    with expect_traffic([server], 20 * 1024):
        assert len(result_rows(run_tool(server, client, f"{command} {remedy}"))) == 1


def test_the_log_says_how_to_hide_iwarp_from_a_program_that_connects_its_own_qps(pair):
    """Gloo is such a program, and takes the device whose name sorts first."""
    server, client = ends_on("iwarp", pair)
    command = "ibv_rc_pingpong -g 0"
    for end in start_pair(server, client, command, f"{command} {server.ipv4}"):
        end.finish(1)
    server.daemon.until_it_says("`verbsctl run --device roce_IF`")
