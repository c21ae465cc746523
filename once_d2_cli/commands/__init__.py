"""One module for each subcommand. Its `run(args)` checks the arguments before it loads a model."""
