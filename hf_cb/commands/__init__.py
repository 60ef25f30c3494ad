"""The subcommands of `hf-cb`. Each has `add_arguments(parser)` and `run(arguments)`.

None imports torch until it needs the model, so `--help` and a bad row are answered at once.
"""
