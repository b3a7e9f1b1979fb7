"""The fuzz targets, their corpus, and the command that runs one."""

import os

from tests.harness.lab import ROOT

CORPUS = ROOT / "tests/fuzz/corpus"
TARGETS = ["roce", "mad", "mpa", "port_mapper", "tcp", "memory_map", "commands", "netlink",
           "work_requests", "fault_spec"]
# libFuzzer checks for leaks whenever an input allocates more than it frees. With a daemon's threads
# most inputs do, so these targets are checked only on exit.
WITH_DAEMON = {"commands", "netlink", "work_requests"}
ENVIRONMENT = {"UBSAN_OPTIONS": "print_stacktrace=1"} | os.environ


def command(build, target):
    return [build / "tests/fuzz/fuzzer", f"--target={target}", "-timeout=60",
            f"-detect_leaks={int(target not in WITH_DAEMON)}",
            f"-artifact_prefix={build}/{target}-"]
