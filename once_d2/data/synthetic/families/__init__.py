"""One module per domain family. Each `build_*` function maps a `Style` to a `Domain`."""
