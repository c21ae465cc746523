"""From features and codes to boxes: one package for each head, and their interface in `base`."""
