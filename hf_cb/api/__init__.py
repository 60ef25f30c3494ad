"""This layer holds what users call: `generate` and the generators, with their options, results and fallbacks."""
