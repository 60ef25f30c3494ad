"""Patches of other libraries: transformers' `generate`, its pipelines, Whisper and PEFT."""
