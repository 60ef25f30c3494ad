"""This package has a module for each subcommand of `hf-cb`.

Each has `HELP`, `add_arguments(parser)` and `run(arguments)`. None imports torch until it needs the
model, so `--help` and a bad row are answered at once.
"""
