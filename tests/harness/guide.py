"""Runs the commands of the guide "Testing your RDMA program", as a user with no root."""

import os
import re

from tests.harness.lab import NOBODY, ROOT, Host

GUIDE = ROOT / "docs/testing-your-program.md"


def follow(lab, is_chosen, *files):
    """Runs the chosen blocks in a directory that has `files`, and returns how many commands they
    had. A command must print the lines that the guide shows, in which "…" stands for any text, and
    must fail only if its comment says so."""
    home = lab.dir / "home"
    home.mkdir()
    for file in files:
        (home / file.name).write_bytes(file.read_bytes())
    os.chown(home, 65534, 65534)
    text = GUIDE.read_text()
    for script, name in re.findall(r"```sh\n(#!/bin/sh\n# (\S+):.*?)```", text, re.S):
        (home / name).write_text(script)
        (home / name).chmod(0o755)

    host = Host(lab)
    host.prefix = NOBODY
    env = {"PATH": f"{lab.verbsctl.parent}:{os.environ['PATH']}", "HOME": str(home),
           "VERBSD_RUNTIME_DIR": str(home / "run")}
    blocks = filter(is_chosen, re.findall(r"```console\n(.*?)```", text, re.S))
    steps = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:[^$].*\n)*)", "".join(blocks), re.M)
    for command, shown in steps:
        output = host.run("sh", "-c", f"cd {home}; {command}", env=env,
                          status=int("# fails" in command))
        for line in shown.splitlines():
            pattern = ".*".join(r"\s+".join(map(re.escape, part.split()))
                                for part in line.split("…"))
            assert re.search(pattern, output), f"{command} did not print '{line}':\n{output}"
    return len(steps)
