"""The fuzz targets, their corpus, and the command that runs one."""

import os

from tests.harness.lab import ROOT

CORPUS = ROOT / "tests/fuzz/corpus"
TARGETS = ["roce", "mad", "mpa", "tcp", "memory_map", "commands", "work_requests"]
# libFuzzer looks for a leak whenever an input has allocated more than it freed. With a daemon's
# threads that is most of them, so these two are checked only on exit.
WITH_DAEMON = {"commands", "work_requests"}
ENVIRONMENT = {"UBSAN_OPTIONS": "print_stacktrace=1"} | os.environ


def command(build, target):
    return [build / "tests/fuzz/fuzzer", f"--target={target}", "-timeout=60",
            f"-detect_leaks={int(target not in WITH_DAEMON)}",
            f"-artifact_prefix={build}/{target}-"]
