"""Shows each case of a GoogleTest program to pytest as a test of its own."""

import subprocess

from tests.lab import BUILD


def program(name):
    return next(path for path in (BUILD / "tests").rglob(name) if path.is_file())


def cases(name):
    listing = subprocess.run([program(name), "--gtest_list_tests"], check=True,
                             stdout=subprocess.PIPE, text=True).stdout
    found, suite = [], ""
    for line in listing.splitlines():
        if line.startswith("  "):
            found.append(suite + line.split()[0])
        else:
            suite = line.split()[0]
    return found


def command(name, case):
    return [program(name), f"--gtest_filter={case}", "--gtest_brief=1"]


def check(output):
    assert "[  PASSED  ] 1 test." in output, output
