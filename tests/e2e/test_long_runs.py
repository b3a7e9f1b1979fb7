"""The runs that are too long for CI share its helpers, and must not be broken unseen."""

import importlib

import pytest

from tests.harness.lab import ROOT

INTEROP = sorted(f"interop.{path.stem}" for path in (ROOT / "tests/interop").glob("test_*.py"))


@pytest.mark.parametrize("module", [*INTEROP, "bench.rows", "soak"])
def test_it_still_loads(module):
    assert importlib.import_module(f"tests.{module}")
