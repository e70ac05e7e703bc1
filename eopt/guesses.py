"""Says where a figure rests on a size that eopt could only guess."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from eopt.ir.graph import Graph
from eopt.ir.liveness import as_run, branch_taken
from eopt.ir.targets.target import Target
from eopt.job import Job

# Guessed sizes are mentioned once they make up one part in this many of a peak.
_NOTABLE = 20


def setting_the_peak(graphs: Iterable[Graph], target: Target) -> list[str]:
    """The guessed tensors at the peak of each graph in which they matter, largest first."""
    names: list[str] = []
    for graph in graphs:
        if any(_guessed(graph)):
            sizes = dict(_at_peak(graph, target))
            if sum(sizes.values()) * _NOTABLE >= as_run(graph, target).peak:
                names += sorted(sizes, key=lambda name: -sizes[name])
    return list(dict.fromkeys(names))


def warn_of_guesses(job: Job, at_peak: list[str], bounded: Graph | None = None) -> None:
    """A budget is a promise about all of the `bounded` graph, where a guess may also be too low."""
    names = at_peak or (list(_guessed(bounded)) if bounded else [])
    promise = "budget" if job.settings.fit is None else "fit"
    doubt = f"the {promise} may not hold" if bounded else "the peak may be far off"
    if names:
        advice = "" if job.settings.inputs else "; --inputs may reveal it"
        job.progress.warn(f"{doubt}, as the size of {names[0]!r} is a guess{advice}")
    calls = (node.op for graph in job.model.graph.walk() for node in graph.nodes)
    calls = (op for op in calls if not op.declaration or op.declaration.workspace is None)
    if opaque := next(filter(job.model.called_by, calls), None):
        job.progress.warn(
            f"{doubt}, as {opaque.kind} is not inlined, and the tensors inside it are not counted"
        )


def depends_on_data(graph: Graph) -> bool:
    """Whether other inputs of the same shapes may take more memory."""
    nodes = ((node, part) for part in graph.walk() for node in part.nodes if node.op.kind == "If")
    return any(_guessed(graph)) or any(branch_taken(node, part) is None for node, part in nodes)


def _guessed(graph: Graph) -> Iterator[str]:
    return (name for part in graph.walk() for name in part.producers if _counts(name, part))


def _counts(name: str, graph: Graph) -> bool:
    return graph.type_of(name).is_guessed and (name in graph.consumers or name in graph.outputs)


def _at_peak(graph: Graph, target: Target) -> Iterator[tuple[str, int]]:
    liveness = as_run(graph, target)
    yield from ((buffer.name, buffer.size) for buffer in liveness.at_peak() if _counts(buffer.name, graph))
    for body in liveness.graph.nodes[int(liveness.live.argmax())].op.graphs if liveness.graph.nodes else ():
        yield from _at_peak(body, target)
