"""The `once` command: `arguments` defines the options, `main` dispatches, and `commands` does the work.

This is a separate top-level package because importing once_d2 takes seconds, and `once --help` should not.
"""
