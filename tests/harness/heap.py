"""Measures a daemon's memory, and tells growth from noise. See programs/count_heap.cc."""

import itertools
import sys
import time

from tests.harness.daemon_tools import status_kib
from tests.harness.lab import preloading

# Tables fill during the first quarter of a run. One may still double later, but the heap may not
# grow by the first of these in both of the last two quarters, or by the second in all.
STEADY_GROWTH_KIB, HEAP_GROWTH_KIB = 16, 128
# The resident size also has the freed pages that the allocator keeps.
RESIDENT_GROWTH_KIB = 512


def heap_file(host):
    return host.lab.dir / f"{host.name}.heap"


def counting_heap(host):
    """Returns a prefix for the command of the host's daemon."""
    return ["env", f"VERBSD_TEST_HEAP={heap_file(host)}", *preloading("count-heap")]


def memory_kib(host):
    """Returns the heap and the resident size. Traffic borrows memory, so the heap is the least of
    many samples."""
    def sample():
        time.sleep(0.01)
        return int.from_bytes(heap_file(host).read_bytes(), sys.byteorder) // 1024
    return min(sample() for _ in range(25)), status_kib(host, "RssAnon")


def check_flat(samples):
    """Takes what memory_kib gave at even intervals, and compares the least of each quarter."""
    quarter = len(samples) // 4
    heap, resident = ([min(sizes[quarter * n:quarter * (n + 1)]) for n in (1, 2, 3)]
                      for sizes in zip(*samples))
    steady = min(later - earlier for earlier, later in itertools.pairwise(heap))
    assert steady < STEADY_GROWTH_KIB and heap[-1] - heap[0] < HEAP_GROWTH_KIB, \
        f"the heap grew: {heap} KiB in the last three quarters"
    assert resident[-1] - resident[0] < RESIDENT_GROWTH_KIB, \
        f"the resident size grew: {resident} KiB in the last three quarters"
