"""What eopt knows of each operator."""

from eopt.ir.ops import arithmetic, indexing, layers, layout, windows  # noqa: F401  (they register)
