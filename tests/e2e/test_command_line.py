"""The command lines of verbsd and verbsctl: what the manual shows, and what `run` passes on."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.harness.guide import GUIDE
from tests.harness.lab import ROOT, Host

# test_lab.py runs the guide's commands in full.
MANUAL = [ROOT / "README.md", *{*ROOT.glob("docs/*.md")} - {GUIDE}, *ROOT.glob("deploy/man/*.scd"),
          ROOT / "deploy/systemd/verbsd.service.in"]
EXAMPLE = ROOT / "config/verbsd.toml"
PRINT_ARGUMENTS = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]


def examples(program):
    """The arguments of each command line with a flag that the manual shows for `program`."""
    start = r"(?:^|^\$ |^sudo |@bindir@/|`)"
    pattern = rf"{start}{program} ((?:[a-z]+ (?:\w+ )?)?-[^`|&#\n]*)"
    found = {line for path in MANUAL for line in re.findall(pattern, path.read_text(), re.M)}
    return sorted(shlex.split(line) for line in found
                  if not line.startswith(("- ", "--version", "lab")))


def test_verbsd_accepts_the_manuals_examples(lab):
    host, lines = Host(lab), examples("verbsd")
    assert len(lines) >= 8
    for words in lines:
        # This checks every flag and starts no daemon. Of two files to check, the last counts.
        assert "[[device]]" in host.run(lab.verbsd, *words, "--check-config", EXAMPLE)


def test_each_flag_in_the_manuals_tables_sets_its_key(lab):
    host = Host(lab)
    rows = re.findall(r"^\| `(\w+\.\w+)` \| `(--[a-z-]+)` \| (\S+) \|",
                      (ROOT / "docs/configuration.md").read_text(), re.M)
    assert len(rows) >= 15
    changed = {"`true`": "off", "`false`": "on", '`"adaptive"`': "busy", '`"info"`': "debug",
               "2": "1", "4096": "1024"}

    def settings(*flags):
        return host.run(lab.verbsd, "--check-config", EXAMPLE, *flags)

    for key, flag, default in rows:
        value = changed.get(default, "7")
        wanted = settings("--set", f"{key}={value}{'ms' if flag.endswith('-ms') else ''}")
        words = [flag] if flag == "--adaptive-moderation" else [flag, value]
        assert settings(*words) == settings(f"{flag}={value}") == wanted != settings()


def test_verbsctl_accepts_the_manuals_examples(lab):
    host, lines = Host(lab), examples("verbsctl")
    assert len(lines) >= 12
    for words in lines:
        # No command gets further than this runtime directory, which cannot be created.
        program = ["true"] if words[0] == "run" and "--" not in words else []
        output = host.run(lab.verbsctl, *words, *program, status=1,
                          env={"VERBSD_RUNTIME_DIR": "/dev/null/verbsd"})
        assert "/dev/null/verbsd" in output


@pytest.mark.parametrize("options", [[], ["--"], ["--device", "roce_lo"],
                                     ["--device=roce_lo", "--device", "iwarp_lo", "--"]])
def test_run_passes_the_programs_arguments_on_untouched(lab, options):
    words = ["--help", "-h", "--", "--device", "x", "--private", "--version", "status", "++", "",
             "[a,b]", "[]", "a b", "--name=", "--"]
    output = Host(lab).run(lab.verbsctl, "run", *options, *PRINT_ARGUMENTS, *words)
    assert json.loads(output) == words


@pytest.mark.parametrize("line, status, text", [
    ("verbsd --help", 0, "--iwarp-crc on|off"),
    ("verbsd --version", 0, "verbsd "),
    ("verbsd --workers", 2, "--workers"),
    ("verbsd --netdev lo eth0", 2, "'eth0'"),
    ("verbsctl -h", 0, "--snaplen"),
    ("verbsctl run --help", 0, "--share-pages"),
    ("verbsctl --version", 0, "verbsctl "),
    ("verbsctl", 2, "name a command"),
    ("verbsctl --json status", 2, "'--json'"),
    ("verbsctl status doctor", 2, "doctor"),
    ("verbsctl run --", 2, "PROGRAM"),
    ("verbsctl run --privat true", 2, "--privat"),
    ("verbsctl run --ignore key true", 2, "--check"),
    ("verbsctl fault", 2, "add, list or clear"),
    ("verbsctl fault ad x", 2, "the nearest is fault add"),
    ("verbsctl lab true", 2, "--hosts"),
    ("verbsctl lab exec -- true", 2, "needs a host"),
    ("verbsctl top --count 0", 2, "--count takes a number from 1"),
])
def test_help_goes_to_stdout_and_a_usage_error_to_stderr(lab, line, status, text):
    program, *words = line.split()
    result = subprocess.run([getattr(lab, program), *words], capture_output=True, text=True,
                            env={"VERBSD_RUNTIME_DIR": "/dev/null/verbsd"})
    used, unused = (result.stderr, result.stdout) if status else (result.stdout, result.stderr)
    assert (result.returncode, unused) == (status, "") and text in used
