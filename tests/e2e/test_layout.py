"""Checks the direction of the source tree's includes and imports. It needs no daemon."""

import graphlib
import re
from pathlib import Path

import pytest

from tests.harness.lab import ROOT

# The directories that each layer may include from, besides its own.
LAYERS = {"config": (), "protocol": (), "verbs_shim/abi": (), "verbs_shim": (),
          "datapath": ("protocol", "verbs_shim/abi"),
          "daemon": ("config", "datapath", "protocol", "verbs_shim/abi")}
# Each of these is one program, whose files may use each other.
PROGRAMS = ("tests/bench", "tests/fuzz")


def dependencies(*directories):
    """Yields (file, what it includes or imports from this tree), as paths from the root."""
    for path in sorted(path for name in directories for path in (ROOT / name).rglob("*")):
        if path.suffix in (".h", ".cc", ".py"):
            text = path.read_text()
            used = re.findall(r'^ *# *include "(.+?)"', text, re.M)
            modules = re.findall(r"^ *(?:from|import) (tests\b\S*|\.\S*)", text, re.M)
            for name in used + [module.replace(".", "/") for module in modules]:
                yield path.relative_to(ROOT), Path(name)


def test_includes_form_no_cycle_among_directories():
    graph = {}
    for file, header in dependencies(*LAYERS):
        if file.parent != header.parent:
            graph.setdefault(header.parent, {})[file.parent] = f"{file} includes {header}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        pytest.fail("\n".join(graph[used][user] for user, used in zip(cycle, cycle[1:])))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_from_the_layers_below_it(layer):
    assert [f"{file} includes {header}" for file, header in dependencies(layer)
            if not any(map(header.is_relative_to, (layer, *LAYERS[layer])))] == []


def test_tests_share_code_only_through_the_harness():
    assert [f"{file} uses {used}" for file, used in dependencies("tests")
            if not any(map(used.is_relative_to, ("tests/harness", *LAYERS)))
            and not any(file.is_relative_to(p) and used.is_relative_to(p) for p in PROGRAMS)] == []
