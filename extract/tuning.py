"""The planner's constants, each with its reason. They bound its search; the cost model alone says what pays.

A rank is a logarithm, so a difference of 0.01 is about 1% of memory.
"""

# When a search starts and stops.

# No search starts if even a peak of zero would improve the rank by less.
NEGLIGIBLE = 1e-4
# Looking for tiles takes far longer than the other moves, so it must be able to gain more.
WORTH_TILES = 2e-3
# Once one plan is built, another is built only if it promises this much. It falls with the effort.
CLOSE_ENOUGH = 0.01
# Without a budget, overlaps and copies for passes may cost this much: by default, 22% more time.
DEAREST_REPEATS = 0.8

# Selection.

# Among choices that the objective rates alike, this much of work and of size decides.
TIE_BREAK = 1e-5
# A node that a rule made is dearer by this share, so the input's form, which runtimes know, wins a tie.
NOVELTY = 1e-3
# Another selection takes about as long as this many nodes, plus the graph's own. Effort buys so many nodes.
NODES_IN_A_TRIAL, NODES_PER_EFFORT = 100, 4_000
# The largest choices come first, so without a budget the search ends once this share has failed in a row.
FRUITLESS_SHARE = 1 / 4

# Sweeps.

# Each level is this share of the last one reached: fine enough for the bisection that follows a miss.
LEVEL_RATIO = 0.7
# At that ratio, enough to get from gigabytes to bytes.
MAX_LEVELS = 48
# Estimates are rough, so a plan that must fit is also aimed this far under its budget.
BUDGET_MARGINS = 1, 0.95, 0.85
# A level that fits only at this many times the work is worth a second look.
STEEP_WORK = 1.5

# Weights.

# Each size is tried as the largest tensor to make at run time, and models have few distinct large ones.
WEIGHT_SIZES_TRIED = 12
# A plan is lean enough to leave room for weights once it takes one part in this many of the budget.
LEAN_PARTS = 16
# How weights are held is chosen by estimates, which each plan that is built corrects for the next.
HOLDINGS_BUILT = 3
# The time that an unpacked weight costs varies much with its shape, so the gain must be clear.
WORTH_HOLDING = 0.02
# The nodes that it takes to keep the runtime from folding one at load.
PIN_NODES = 5
# A fit is after speed at the sizes that it holds for. The worst slowdown at any other counts this much.
FIT_RANGE_SHARE = 0.1
# Where nothing fits, twice the work must save a tenth. The last bytes take tiles too slow even to try.
FLOOR_WORK_WEIGHT = 0.15
# An If around the whole graph hides it from other tools and providers, so it must gain this much.
WORTH_WRAPPING = 0.05
# Kernels that work in place, or are fused, may leave the input's arena at this share of its prediction.
SURE_OF_ARENA = 0.5
# The second block may fit into the first run's fragments, so wrapping must do no harm at this share of it.
SURE_OF_WRAPPING = 0.25
# The summary names a session option that would save this share of the whole process.
WORTH_MENTIONING = 0.05

# Versions.

# A second version doubles the nodes, and hides the graph from other tools, so it must gain this much.
WORTH_VERSIONS = 0.05
# Fusing a quantized model's groups takes copies for each version, which are not predicted.
WORTH_QUANTIZED_VERSIONS = 0.25
# Or it must spare small inputs a slowdown that costs this much: by default, one of 14%.
WORTH_SPARING = 0.3
# Each round finds the premises for a few more levels of a network's strides.
PREMISE_ROUNDS = 3
# It is planned as if inputs under this share of the planned one ran untiled.
SMALL_INPUT = 1 / 4

# Recomputation.

# Enough for a spelled-out layer. It bounds the operands of a recipe too, and the results of each node in it.
MAX_RECIPE_NODES = 32
# A pass gets its own copy of a tensor only from operands that are this many times smaller.
PASS_SHRINKAGE = 4
# The shares of the peak from which a kernel's workspace is a barrier, and a tensor that stays whole is one.
BARRIER_SHARE, WHOLE_SHARE = 1 / 2, 1 / 8
# Copies for passes take a search of their own, so they must be able to gain this much.
WORTH_PASSES = 0.05
# So many sets of them are tried, in which prices for a byte within this factor count as one.
PASS_SETS, SIMILAR_PRICES = 3, 2
# A barrier's other form may hold a barrier too, as projecting attention holds causal attention.
BARRIER_ROUNDS = 2
# With up to this many kinds of barrier, each is also left as it is in turn.
BARRIER_KINDS = 2
# The exact search is exponential in a window's nodes. Those grow with the effort, and states with its square.
WINDOW_NODES, WINDOW_NODES_PER_EFFORT = 14, 4
STATES_PER_WINDOW, STATES_IN_ALL = 5_000, 15_000

# Tiling.

# A band is grown only from a node whose own tensors make up this much of the level.
SEED_SHARE = 1 / 8
# Tensors within this factor of each other count as one size, which bounds the parts of a band to try.
SIMILAR_SIZES = 1.5
# How far a region may reach for a narrow point: a normalization that is spelled out, and a residual.
NEARBY_NODES = 24
# A region's edge inside a fusion, or on a merged axis, counts as this many times its bytes.
AWKWARD_EDGE = 4
# Dense where one more trip changes the peak most.
TRIP_COUNTS = 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 4096
# Beyond this, copies of the nodes take the runtime longer to load than a Loop takes to run.
MAX_UNROLLED = 64
# Without control flow, all the tiles of a graph may add this many nodes. The later moves go over each.
MAX_UNROLLED_NODES = 10_000
# Loops inside a Loop: enough for batch, heads and queries.
MAX_NESTING = 2
# A tile with Loops inside it is priced as if they left this share of its bytes.
INNER_SHARE = 1 / 4
# Tiles shrink for a larger input until that would add this share to their region's work. The sizes to stop
# at are the planned one, so many halvings of it, and a single unit.
SHRINKING_SLOWDOWN, SHRINKING_HALVINGS = 0.1, 3
# Beyond the planned sizes, a tile with a halo may take this share of what its region's results grow by.
GROWN_TILE = 1 / 2
# The graph computes a tile's bytes from this many products of sizes: the largest.
SIZE_TERMS = 3
# The nodes that it takes to find where a tile starts, and to go on to the next.
BOUND_NODES = 3
# The nodes that it takes to join one result. Computing the size of a Loop's tiles takes twice as many.
GLUE_NODES = 8
# The nodes that it takes to find a stage's bounds and hand its rows on, on every trip.
STAGE_NODES = 32
# Stages could gain little on tiles whose halo adds no more than this share to their region's work.
CHEAP_HALO = 0.04
# Stages are sought for tiles of so many times the region's halo, and among so many places to cut it.
STAGED_HALOS, MAX_STAGES = (1 / 8, 1 / 2, 2), 32
# A tile with a halo that has tiles along another axis inside it is this many halos wide.
OUTER_HALOS = 8
# Those are worth pricing once tiles along one axis would add this share to their region's work.
DEAR_HALO = 0.25
# A deep stretch of windows is also cut in halves at a narrow point, this many times over.
HALVINGS_OF_DEPTH = 3
# Each try at a cover may demand that more tensors stay in their stacks, or give up on some.
STACKING_TRIES = 6
