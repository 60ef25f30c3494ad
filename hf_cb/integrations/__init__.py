"""Integrations patch or serve another library: transformers' `generate`, its pipelines and Whisper."""
