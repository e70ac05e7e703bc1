"""The built-in rules whose names give way to those in a user's file."""

# The first release had no rules of these names, so a user's file may have them, and keeps them.
NEWER_RULES = frozenset({
    "narrow-weights", "share-transposed-tables", "tile-reversal", "tile-whole-slice", "tile-scatter",
    "tile-one-hot", "split-group-norm", "split-layer-norm", "split-softmax", "split-dynamic-quantizer",
    "resize-by-scales",
})  # fmt: skip
# All the rules in these files are newer too.
NEWER_FILES = (
    "attention-forms", "tile.attention", "tile.contributed", "tile.images", "tile.state", "indices",
    "activations", "affine", "transposes",
)  # fmt: skip
