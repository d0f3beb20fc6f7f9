"""Draw each conv block's lead over torch.compile, from the JSON file of a benchmark run."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

PANELS = {
    "blocks": "Forward",
    "blocks_cudnn": "Forward, with cudnn.benchmark",
    "blocks_bfloat16": "Forward, in bfloat16",
    "training": "Forward and backward",
}


def draw(results: dict[str, Any]) -> Figure:
    """One panel for each section that has blocks, from the slowest block to the fastest."""
    panels = {
        title: sorted(
            (row["over compile"], name.removeprefix("block "))
            for name, row in results["sections"].get(section, {}).items()
            if "accurate" in row
        )
        for section, title in PANELS.items()
    }
    panels = {title: leads for title, leads in panels.items() if leads}
    if not panels:
        raise ValueError("the results have no conv blocks: run the blocks or training section")
    figure = Figure(figsize=(10, 0.6 + 2 * len(panels)), layout="constrained")
    figure.suptitle(f"Speed-up over torch.compile, {results['run']['card']}")
    figure.supxlabel("KernelBench task", fontsize="medium")
    for index, (title, leads) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(panels), 1, index, title=title, xmargin=0.01)
        colors = ["tab:blue" if lead >= 1 else "tab:red" for lead, _ in leads]
        heights = [lead - 1 for lead, _ in leads]
        axes.bar([name for _, name in leads], heights, bottom=1, color=colors)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.tick_params("x", labelsize=7)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.results.read_text())).savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
