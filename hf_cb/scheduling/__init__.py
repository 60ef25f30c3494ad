"""Scheduling decides which jobs run, and where their keys lie.

It works in plain integers, without torch.
"""
