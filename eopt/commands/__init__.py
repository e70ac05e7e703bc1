"""One module for each command, with its Python function. `eopt.cli` only parses flags and prints."""
