"""Measures verbsd beside other software on the same link. Each host has one core to itself."""

import argparse
import json
import re
import statistics
import sys
import traceback
from pathlib import Path

from tests.bench.plot import plot
from tests.bench.rows import ROWS, SETUPS
from tests.bench.scorecard import SCORECARD
from tests.harness.lab import BUILD, Lab


def choose(among, pattern):
    """Returns the rows that match, and the rows that they are compared with."""
    wanted = {row.name for row in among if re.search(pattern, row.name)}
    wanted |= {target.reference for row in ROWS if row.name in wanted for target in row.targets}
    return [row for row in ROWS if row.name in wanted]


def measure_all(rows, rounds):
    """Returns each row's figures by round, and the measurements that failed. Rounds are
    interleaved, so that a noisy minute does not fall on one row alone."""
    samples, failures = {}, []
    setups = list(dict.fromkeys(row.setup for row in rows))
    guests = [setup for setup in setups if setup.startswith("guests")]

    def measure(setup, hosts, number):
        print(f"round {number + 1} of {rounds}: {setup}", file=sys.stderr)
        for row in (row for row in rows if row.setup == setup):
            try:
                figure = row.measure(*hosts)
            except AssertionError:
                # The hosts are now in an unknown state, but the figures so far are still good.
                traceback.print_exc()
                failures.append(f"{setup}, from '{row.name}' on, in round {number + 1}")
                return
            samples.setdefault(row.name, {})[number] = figure
            print(f"  {row.name}: {figure:.4g} {row.unit}", file=sys.stderr)

    for number in range(rounds):
        for setup in (setup for setup in setups if setup not in guests):
            with Lab() as lab:
                measure(setup, SETUPS[setup](lab), number)
    # Guests are slow to start and would disturb the other rows, so they run last, booted once.
    with Lab() as lab:
        running = {setup: SETUPS[setup](lab) for setup in guests}
        for number in range(rounds):
            for setup, hosts in running.items():
                measure(setup, hosts, number)
    return samples, failures


def judge(row, target, samples):
    """Compares a row with its target, round by round. A margin of 1 or more means it is met."""
    ours = samples[row.name]
    theirs = samples[target.reference] if target.reference else dict.fromkeys(ours, 1)
    score = statistics.median(ours[number] / theirs[number] for number in ours.keys() & theirs)
    margin = score / target.least if target.least else \
        target.most / max(score, 1e-9) if target.most else None
    return {"row": row.name, "reference": target.reference, "score": score,
            "least": target.least or None, "most": target.most or None, "margin": margin}


def in_words(verdict):
    words = [f"{verdict['score']:.2f} x {verdict['reference']}"] if verdict["reference"] else []
    if verdict["margin"] is not None:
        bound = f"at least {verdict['least']}" if verdict["least"] else f"at most {verdict['most']}"
        words.append(f"({bound}: {'holds' if verdict['margin'] >= 1 else 'MISSED'})")
    return " ".join(words)


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true",
                        help="only the scorecard, which takes about five minutes")
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to measure")
    parser.add_argument("--output", type=Path, default=BUILD, metavar="DIR",
                        help="for bench.json and bench.svg")
    options = parser.parse_args()
    rows = choose(SCORECARD if options.quick else ROWS, options.only)
    samples, failures = measure_all(rows, options.rounds)
    rows = [row for row in rows if row.name in samples]
    values = {name: list(by_round.values()) for name, by_round in samples.items()}
    medians = {name: statistics.median(values[name]) for name in values}

    verdicts = []
    print(f"{'':40}{'median':>10} {'':12}{'range':>20}")
    for row in rows:
        own = [judge(row, target, samples) for target in row.targets
               if samples[row.name].keys() & samples.get(target.reference or row.name, {})]
        spread = f"{min(values[row.name]):.4g} to {max(values[row.name]):.4g}"
        print(f"{row.name:40}{medians[row.name]:10.3f} {row.unit:12}{spread:>20}  "
              + "; ".join(map(in_words, own)))
        verdicts += own

    figures = [{"name": row.name, "unit": row.unit, "median": medians[row.name],
                "samples": values[row.name]} for row in rows]
    (options.output / "bench.json").write_text(
        json.dumps({"rows": figures, "comparisons": verdicts}, indent=1) + "\n")
    if bounded := [verdict for verdict in verdicts if verdict["margin"] is not None]:
        plot(bounded, options.output / "bench.svg")
        held = sum(verdict["margin"] >= 1 for verdict in bounded)
        print(f"{held} of {len(bounded)} targets hold")
    if failures:
        sys.exit("Not measured: " + "; ".join(failures))


if __name__ == "__main__":
    main()
