"""Shows each case of a GoogleTest program to pytest as a test of its own."""

import re
import subprocess

from tests.harness.lab import BUILD

# These api-tests cases run on one transport: the other lacks the feature, or has its own case.
ONLY_ON = {
    "iwarp": r"Iwarp\.",
    "roce": r"Datagram\.|Isolation\.AThirdQp|BrokenRings\.|Queues\.Overrun|Xrc"
            r"|Cm\.(ServiceResolution|OptionsReach|PortsConflict|CallsOutOfTurn|Ece|Uc|ASendOnly)"
            r"|Transfer\.(AShortReceive|WithNoReceive|APeerThatIsGone|AQpWorksAgain|Sqd"
            r"|ARequestThatTheQpCannotTake|ABatchThatFails)",
}


def program(name, build=BUILD):
    return next(path for path in (build / "tests").rglob(name) if path.is_file())


def cases(name, build=BUILD, emulator=()):
    listing = subprocess.check_output([*emulator, program(name, build), "--gtest_list_tests"],
                                      text=True)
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


def cases_for(transport):
    others = ONLY_ON["roce" if transport == "iwarp" else "iwarp"]
    elsewhere = re.compile("Advertised|Staged|(Roce|RoceDirect)?Stall|LateEvents|Checker"
                           f"|(Roce)?(Faults|FailingCalls)|{others}")
    return [case for case in cases("api-tests") if not elsewhere.match(case)]
