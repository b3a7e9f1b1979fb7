"""The counters that have moved in this run, in a daemon or in the simulator."""

import contextlib
import json
import subprocess

COUNTERS = set()


def values_in(report):
    """The name and value of each counter of each device, from `verbsctl counters --json`."""
    return [item for device in report.values()
            for item in (device["device"] | device["ports"]["1"]).items()]


def read_daemon(verbsctl, runtime_dir, seconds):
    """One that does not answer adds nothing."""
    with contextlib.suppress(subprocess.SubprocessError):
        report = subprocess.run([verbsctl, "counters", "--json"], check=True, timeout=seconds,
                                env={"VERBSD_RUNTIME_DIR": str(runtime_dir)},
                                capture_output=True).stdout
        COUNTERS.update(name for name, value in values_in(json.loads(report)) if value)
