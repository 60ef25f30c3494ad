"""The choice of the jobs that run, and of where their keys lie. It is all plain integers, without torch."""
