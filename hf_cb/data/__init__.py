"""This package runs resumable jobs on files: it reads rows, generates, and stores the results.

`driver.py` runs a job, and is the place to start reading. `generate_job.py` and `openai/` are the
two kinds of job.
"""

from .arguments import job_parser
from .job import run_job
from .scoring import mean_metric
from .tables import read_rows

__all__ = ["job_parser", "mean_metric", "read_rows", "run_job"]
