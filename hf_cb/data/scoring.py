"""This module makes an `evaluate` metric of a plain function, so that nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean
from typing import Any


def mean_metric(score: Callable[[str, str], dict[str, float]]) -> Any:
    """Return a metric that averages `score(prediction, reference)` over the rows.

    Use it as `metric.compute(predictions=..., references=...)`. It needs the `evaluate` extra.
    """
    import datasets
    import evaluate

    class MeanMetric(evaluate.Metric):
        def _info(self) -> Any:
            features = datasets.Features(
                dict.fromkeys(("predictions", "references"), datasets.Value("string"))
            )
            return evaluate.MetricInfo(
                description=score.__doc__ or "", citation="", features=features
            )

        def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
            rows = [score(*pair) for pair in zip(predictions, references, strict=True)]
            return {name: fmean(row[name] for row in rows) for name in rows[0]}

    return MeanMetric(keep_in_memory=True)
