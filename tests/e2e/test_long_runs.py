"""The runs that are too long for CI use the harness too, so CI checks that they can be imported."""

import importlib

import pytest

from tests.harness.heap import check_flat
from tests.harness.lab import ROOT

INTEROP = sorted(f"interop.{path.stem}" for path in (ROOT / "tests/interop").glob("test_*.py"))


@pytest.mark.parametrize("module", [*INTEROP, "bench.rows", "soak"])
def test_the_module_can_be_imported(module):
    assert importlib.import_module(f"tests.{module}")


def test_the_soak_tells_steady_growth_from_a_table_that_doubles():
    check_flat([(4000 + 64 * (minute > 12), 9000) for minute in range(20)])
    with pytest.raises(AssertionError, match="the heap grew"):
        check_flat([(4000 + 4 * minute, 9000) for minute in range(20)])
