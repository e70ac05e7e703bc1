"""Places a model's tensors in one block of memory, and runs it there."""
