"""What users call: `generate`, the generators and `score`, with their options and results.

A call is read in `call.py`, and a request in `frontend.py`. Their jobs pass `admission.py`, and
`run.py` drives the engine. What raises a `Fallback` on the way goes to `stock/`.
"""
