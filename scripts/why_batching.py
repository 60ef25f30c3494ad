"""Why batching pays: a QKV projection on a batch, against one row at a time."""

from __future__ import annotations

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from bench import report
from bench.floor import best_seconds
from matplotlib.figure import Figure


def one_at_a_time(layer: torch.nn.Linear, x: torch.Tensor) -> list[torch.Tensor]:
    return [layer(row) for row in x.split(1)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--hidden-size", type=int, default=576, help="the projection is three times as wide")
    add("--batch-sizes", type=int, nargs="+", default=list(range(1, 16)), help="rows")
    add(
        "--lengths",
        type=int,
        nargs="+",
        default=[3, 35, 365, 3501, 11111],
        help="tokens in each row",
    )
    add(
        "--repeats",
        type=int,
        default=2,
        help="the best counts, after one to warm up; short rows get 20 times as many",
    )
    add("--device", default="cpu", help="for torch")
    add(
        "--dtype",
        default="float32",
        choices=("float32", "bfloat16", "float16"),
        help="of the layer",
    )
    add("--json", type=Path, help="write the timings here")
    add("--plot", type=Path, help="draw them here")
    arguments = parser.parse_args()
    if (
        min(arguments.hidden_size, arguments.repeats, *arguments.batch_sizes, *arguments.lengths)
        < 1
    ):
        parser.error("sizes, lengths and repeats must be at least 1")
    device, dtype, hidden = (
        torch.device(arguments.device),
        getattr(torch, arguments.dtype),
        arguments.hidden_size,
    )
    layer = torch.nn.Linear(hidden, 3 * hidden, bias=False, device=device, dtype=dtype)

    timings, gains = [], {}
    for length in arguments.lengths:
        for rows in arguments.batch_sizes:
            x, repeats = (
                torch.randn(rows, length, hidden, device=device, dtype=dtype),
                arguments.repeats,
            )
            repeats *= 20 if length < 100 else 1
            batched, singly = (
                best_seconds(partial(f, x), device, repeats)
                for f in (layer, partial(one_at_a_time, layer))
            )
            timings.append(
                {
                    "length": length,
                    "rows": rows,
                    "batched_seconds": batched,
                    "one_at_a_time_seconds": singly,
                }
            )
            gains[length, rows] = singly / batched
    table = [
        [str(rows), *(f"{gains[n, rows]:.2f}x" for n in arguments.lengths)]
        for rows in arguments.batch_sizes
    ]
    print(
        report.markdown([["rows", *(f"length {length}" for length in arguments.lengths)], *table])
    )
    if arguments.json:
        settings = {"hidden_size": hidden, "dtype": arguments.dtype, "repeats": arguments.repeats}
        result = report.header(arguments.device) | {"settings": settings, "timings": timings}
        arguments.json.write_text(json.dumps(result, indent=1) + "\n")
    if arguments.plot:
        figure = Figure(figsize=(6.5, 3.4), layout="constrained")
        axes = figure.subplots()
        for length in arguments.lengths:
            axes.plot(
                arguments.batch_sizes,
                [gains[length, rows] for rows in arguments.batch_sizes],
                ".-",
                label=length,
            )
        axes.set(xlabel="rows", ylabel="speed-up over one row at a time", ylim=(0, None))
        axes.legend(title="tokens in a row", frameon=False)
        figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
