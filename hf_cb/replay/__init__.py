"""The recording of a model's pass, and its replay without the model's Python."""
