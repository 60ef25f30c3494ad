"""Charts stored benchmark results: the useful tokens/s of their common contenders, relative to OpenVINO GenAI."""

from __future__ import annotations

import argparse
from pathlib import Path

from bench import report
from matplotlib.figure import Figure

COLOURS = {"hf-cb": "#d95f02", "openvino": "#4477aa"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", default="docs/images/speed.png")
    arguments = parser.parse_args()
    runs = {path.stem: report.read(path)["contenders"] for path in arguments.results}
    names = [
        name for name in next(iter(runs.values())) if all(name in run for run in runs.values())
    ]
    figure = Figure(figsize=(1.5 * len(runs) + 1, 0.4 * len(names) + 0.8), layout="constrained")
    for axes, (title, run) in zip(
        figure.subplots(1, len(runs), sharey=True, squeeze=False)[0], runs.items(), strict=True
    ):
        speeds = [run[name].get("useful_tokens_per_second", 0) for name in names]
        if "openvino" not in run:
            parser.error(f"{title} has no result for the contender `openvino`")
        ratios = [speed / run["openvino"]["useful_tokens_per_second"] for speed in speeds]
        bars = axes.barh(names, ratios, color=[COLOURS.get(name, "#bbbbbb") for name in names])
        axes.bar_label(
            bars,
            [f"{ratio:.2f}x" if ratio else "failed" for ratio in ratios],
            padding=2,
            fontsize=8,
        )
        axes.set(title=title, xticks=[], xlim=(0, 1.5 * max(ratios)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
