"""Runners turn a step's plan into logits. `probe.choose_runner` picks the fastest that is exact for a model."""
