"""This package implements OpenAI's batch format, which has a request or a response on each line.

`batch_job.py` reads the lines, `bodies.py` declares their fields, `options.py` turns those into
options of generation, and `responses.py` writes the answers.
"""
