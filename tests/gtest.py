"""Shows each case of a GoogleTest program to pytest as a test of its own."""

import subprocess

from tests.lab import BUILD


def program(name, build=BUILD):
    return next(path for path in (build / "tests").rglob(name) if path.is_file())


def cases(name, build=BUILD):
    listing = subprocess.run([program(name, build), "--gtest_list_tests"], check=True,
                             stdout=subprocess.PIPE, text=True).stdout
    found, suite = [], ""
    for line in listing.splitlines():
        if line.startswith("  "):
            found.append(suite + line.split()[0])
        else:
            suite = line.split()[0]
    return found


def command(name, case, build=BUILD):
    return [program(name, build), f"--gtest_filter={case}", "--gtest_brief=1"]


def check(output):
    assert "[  PASSED  ] 1 test." in output, output
