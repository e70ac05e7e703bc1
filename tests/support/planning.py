"""The planner's own objects for a model, for tests that call its parts directly."""

from contextlib import contextmanager

import numpy as np
from case_checks import session

from eopt.cost_models import MemoryCost
from eopt.extract.space import SearchSpace
from eopt.ir.onnx.load import load
from eopt.ir.onnx.save import to_proto
from eopt.ir.packaging import unwrapped
from eopt.options import Settings
from eopt.pipeline import extraction
from eopt.stats import Progress

# The default cost finds nothing worth saving in a model that is small beside the runtime.
LEAN = MemoryCost(process_weight=0)


@contextmanager
def planning(model, **options):
    """Gives the search space, the goal, and a function that turns a plan into a model."""
    with extraction(model, Settings.of(options), Progress(lambda warning: None)) as extracted:
        space = SearchSpace(extracted.context, extracted.job.model.graph, extracted.simplified.graph)
        yield space, extracted.goal, lambda plan: to_proto(extracted.model(plan))


def main_nodes(model):
    """Those of the main graph, or of the branch that eopt wrapped it in."""
    return unwrapped(load(model)).graph.nodes


def assert_same_results(model, result, **shapes):
    feeds = {
        name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in shapes.items()
    }
    wanted, got = (session(one, defaults=True).run(None, feeds) for one in (model, result))
    for one, other in zip(wanted, got, strict=True):
        np.testing.assert_allclose(other, one, rtol=1e-4, atol=1e-4)
