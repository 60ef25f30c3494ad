"""Resumable jobs on files, which read rows, generate, and store the results.

`driver.py` runs a job, and is the place to start reading. `generate_job.py` and `batch_job.py` are
the two kinds of job.
"""

from .arguments import job_parser
from .job import mean_metric, run_job
from .tables import read_rows

__all__ = ["job_parser", "mean_metric", "read_rows", "run_job"]
