"""The choice of the fastest runner that gives stock's answers for a model. Start at `choose.py`."""
