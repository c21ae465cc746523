"""Code sources with trainable parameters, for the paper's two stages."""
