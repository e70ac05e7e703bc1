"""One record for each operator, and a file for each family. `records.Operator` says what a record holds."""

from eopt.ir.ops import (  # noqa: F401  (importing a family enters its records)
    attention,
    control,
    creation,
    einsum,
    elementwise,
    indexing,
    layout,
    normalizations,
    opaque,
    products,
    quantization,
    recurrent,
    reductions,
    resampling,
    views,
    windows,
)
