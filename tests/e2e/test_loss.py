"""Stock programs across a bridge that drops 1% of RoCE packets."""

import pytest

from tests.harness.lab import MIB, lose_packets, result_rows, run_tool
from tests.harness.stock_tools import rping


@pytest.fixture(scope="module")
def dropped(switched):
    return lose_packets(switched[0], 1)


@pytest.fixture
def lossy(switched, dropped):
    before = dropped()
    yield switched[2], switched[1]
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
