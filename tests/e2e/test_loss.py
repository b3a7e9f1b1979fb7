"""Stock programs between hosts that each lose 1% of the RoCE packets they send."""

import pytest

from tests.harness.lab import MIB, inject_fault, result_rows, run_tool
from tests.harness.stock_tools import rping


@pytest.fixture(scope="module")
def dropped(hosts):
    return inject_fault(hosts, "drop=1%")


@pytest.fixture
def lossy(hosts, dropped):
    before = dropped()
    yield hosts[1], hosts[0]
    assert dropped() > before


@pytest.mark.parametrize("options", ["-g 1", "-g 1 -e", "-g 1 -N", "-g 0"])
def test_pingpong(lossy, options):
    output = run_tool(*lossy, f"ibv_rc_pingpong -c -s 16384 -n 100 {options}")
    assert "100 iters in" in output


@pytest.mark.parametrize("kind", ["bw", "lat"])
@pytest.mark.parametrize("operation", ["write", "read", "send"])
def test_largest_messages(lossy, operation, kind):
    output = run_tool(*lossy, f"ib_{operation}_{kind} -x 1 -F -s {8 * MIB} -n 5 -u 17")
    assert result_rows(output)[0][0] == 8 * MIB


@pytest.mark.parametrize("kind", ["bw", "lat"])
@pytest.mark.parametrize("operation", ["write", "read", "send", "atomic"])
def test_small_messages(lossy, operation, kind):
    output = run_tool(*lossy, f"ib_{operation}_{kind} -x 1 -F -s 8 -n 1500 -u 17")
    assert result_rows(output)[0][:2] == [8, 1500]


def test_rping_finds_every_byte_right(lossy):
    rping(*lossy, count=15, size=65000)
