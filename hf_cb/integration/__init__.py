"""`generate`'s arguments to jobs, and jobs to stock's output. The only code that patches transformers."""
