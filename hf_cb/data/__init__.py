"""Dataset jobs: read rows, generate for each, and keep the results safe. Needs the `datasets` extra."""

from .job import job_parser, run_job
from .scoring import mean_metric
from .tables import read_rows

__all__ = ["job_parser", "mean_metric", "read_rows", "run_job"]
