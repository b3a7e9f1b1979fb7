"""Plots a bar for each target, which shows by what factor the result beats or misses it."""

import matplotlib
import matplotlib.pyplot as plt

MAX_MARGIN = 8


def plot(verdicts, path):
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "verbsd", "font.size": 8})
    figure, axes = plt.subplots(figsize=(8, 0.8 + 0.2 * len(verdicts)), layout="constrained")
    margins = [min(max(verdict["margin"], 1 / MAX_MARGIN), MAX_MARGIN) for verdict in verdicts]
    axes.barh([verdict["row"] + (f" / {verdict['reference']}" if verdict["reference"] else "")
               for verdict in verdicts], [margin - 1 for margin in margins], left=1,
              color=["tab:blue" if margin >= 1 else "tab:orange" for margin in margins])
    axes.set_xscale("log", base=2)
    axes.set_xlim(1 / MAX_MARGIN, MAX_MARGIN)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times better than the target")
    axes.margins(y=0.01)
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
