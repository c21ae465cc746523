"""The sources of training batches. Importing this package registers them."""

from . import domain_episodes, episodes, images  # noqa: F401
