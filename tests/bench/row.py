"""The form of a row of the benchmark."""

from typing import Callable, NamedTuple


class Target(NamedTuple):
    """Bounds a row, or its ratio to another. With no bound, the ratio is only shown."""
    reference: str | None = None
    least: float | None = None
    most: float | None = None


class Row(NamedTuple):
    name: str
    unit: str
    measure: Callable
    setup: str
    targets: list[Target] = []
