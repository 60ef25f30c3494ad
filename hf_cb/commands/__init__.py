"""The subcommands of `hf-cb`. Each has `add_arguments(parser)` and `run(arguments)`."""
