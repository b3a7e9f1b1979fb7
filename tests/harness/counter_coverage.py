"""Records which counters have been nonzero in this run, in a daemon or in the simulator."""

import contextlib
import json
import subprocess

COUNTERS = set()


def counter_values(report):
    """Returns (name, value) for each counter of each device in `verbsctl counters --json`."""
    return [item for device in report.values()
            for item in (device["device"] | device["ports"]["1"]).items()]


def read_daemon(verbsctl, runtime_dir, seconds):
    """Adds the daemon's nonzero counters to COUNTERS, unless it does not answer."""
    with contextlib.suppress(subprocess.SubprocessError):
        report = subprocess.run([verbsctl, "counters", "--json"], check=True, timeout=seconds,
                                env={"VERBSD_RUNTIME_DIR": str(runtime_dir)},
                                capture_output=True).stdout
        COUNTERS.update(name for name, value in counter_values(json.loads(report)) if value)
