"""The guided head, which version 1 model directories and the shipped DINOv2 weights use, and version 1 class files."""
