"""From an image to features that know no class."""
