"""Runs the fuzz targets that ./dev has built, as many at a time as there are CPUs."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.harness.fuzzer import CORPUS, ENVIRONMENT, TARGETS, WITH_DAEMON, command
from tests.harness.lab import ROOT

BUILD = ROOT / "build/fuzz"
MAX_KEPT_INPUTS = 60


def fuzz(target, seconds):
    """Returns whether it found nothing."""
    grown, log = BUILD / "corpus" / target, BUILD / f"{target}.log"
    grown.mkdir(parents=True, exist_ok=True)
    # libFuzzer lengthens its inputs as runs accumulate, and targets with a daemon run slowly.
    sizes = ["-max_len=300", "-len_control=0"] if target in WITH_DAEMON else \
        ["-max_len=1024", "-len_control=20"]
    with log.open("w") as output:
        status = subprocess.run(
            command(BUILD, target) + [f"-max_total_time={seconds}", *sizes, grown, CORPUS / target],
            stdout=output, stderr=output, env=ENVIRONMENT).returncode
    text = log.read_text(errors="replace")
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+) ft: (\d+) corp: (\d+).* exec/s: (\d+)", text)
    if status == 0 and done:
        print("{}: {} runs, {} edges, {} features, {} inputs kept, {} runs/s"
              .format(target, *done.groups()), flush=True)
        return True
    report = re.split(r"^#\d+\s.*\n", text, flags=re.M)[-1]
    found = re.search(r"Test unit written to (\S+)", text)
    repeat = f"\nTo repeat it: {' '.join(map(str, command(BUILD, target)[:2]))} {found[1]}" \
        if found else ""
    print(f"{report}\n{target}: FAILED, see {log}{repeat}", flush=True)
    return False


def keep(target):
    """Replaces the committed corpus with the few grown inputs that reach the most edges."""
    control, unused = BUILD / f"{target}.merge", BUILD / "corpus/empty"
    control.unlink(missing_ok=True)
    shutil.rmtree(unused, ignore_errors=True)
    unused.mkdir()
    subprocess.run(command(BUILD, target) + [
        "-set_cover_merge=1", "-use_counters=0", f"-merge_control_file={control}", unused,
        BUILD / "corpus" / target, CORPUS / target],
        check=True, stderr=subprocess.DEVNULL, env=ENVIRONMENT)
    # The control file has two counts, the inputs' names, and a line of features for each.
    count, _, *lines = control.read_text().splitlines()
    inputs = [Path(name) for name in lines[:int(count)]]
    reach = {inputs[int(words[1])]: set(words[2:])
             for words in map(str.split, lines) if words[0] == "FT"}
    kept, reached = {}, set()
    while len(kept) < MAX_KEPT_INPUTS:
        best = max(reach, key=lambda path: len(reach[path] - reached))
        if reach[best] <= reached:
            break
        reached |= reach[best]
        kept[best.name[:12]] = best.read_bytes()
    for path in list((CORPUS / target).iterdir()):
        path.unlink()
    for name, data in kept.items():
        (CORPUS / target / name).write_bytes(data)
    print(f"{target}: {len(kept)} inputs reach {len(reached)} of "
          f"{len(set().union(*reach.values()))} features")


def main():
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--keep", action="store_true", help="then renew tests/fuzz/corpus")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    options = parser.parse_args()
    targets = list(dict.fromkeys(options.targets)) or TARGETS
    if unknown := set(targets) - set(TARGETS):
        parser.error(f"there is no target {', '.join(unknown)}")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        if not all(list(pool.map(lambda target: fuzz(target, options.seconds), targets))):
            sys.exit(1)
    for target in targets if options.keep else []:
        keep(target)


if __name__ == "__main__":
    main()
