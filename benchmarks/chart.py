"""Draw each conv block's lead over torch.compile."""

from matplotlib.figure import Figure

from . import results, summary

PANELS = {
    "blocks": "Forward",
    "blocks_cudnn": "Forward, with cudnn.benchmark",
    "blocks_bfloat16": "Forward, in bfloat16",
    "training": "Forward and backward",
}

Panels = dict[str, list[tuple[float, str]]]


def _leads(found: results.Results, section: str) -> list[tuple[float, str]]:
    leads = summary.leads(summary.among(results.rows(found, section), "^block "), "compile")
    return sorted((lead, name.removeprefix("block ")) for name, lead in leads.items())


def panels(found: results.Results) -> Panels:
    """For each section that has blocks, their leads and names, from the slowest to the fastest."""
    return {
        f"{title}, {found[section]['card']}": leads
        for section, title in PANELS.items()
        if (leads := _leads(found, section))
    }


def draw(panels: Panels) -> Figure:
    """One above the other."""
    figure = Figure(figsize=(10, 0.6 + 2 * len(panels)), layout="constrained")
    figure.suptitle("Speed-up over the fastest mode of torch.compile")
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
