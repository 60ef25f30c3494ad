"""The runners, which turn a step's plan into logits. `probe/` picks the fastest that is exact for a model."""
