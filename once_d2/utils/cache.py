"""The directory of files that can be created again."""

from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of the user's cache, without creating it: `~/.cache/once_d2/NAME` on Linux."""
    return user_cache_path("once_d2", appauthor=False) / name
