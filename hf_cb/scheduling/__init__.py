"""Who runs, and where spans and pieces lie. Plain integers, no torch."""
