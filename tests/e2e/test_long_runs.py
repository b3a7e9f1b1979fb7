"""The runs that are too long for CI use the harness too, so CI checks that they can be imported."""

import importlib

import pytest

from tests.harness.lab import ROOT

INTEROP = sorted(f"interop.{path.stem}" for path in (ROOT / "tests/interop").glob("test_*.py"))


@pytest.mark.parametrize("module", [*INTEROP, "bench.rows", "soak"])
def test_the_module_can_be_imported(module):
    assert importlib.import_module(f"tests.{module}")
