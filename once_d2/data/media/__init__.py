"""Decoding and encoding image and video files."""
