"""Selection on an e-graph in egglog's JSON form."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from eopt.extract.select.problem import Choice, Problem
from eopt.extract.select.selector import select
from eopt.ir.errors import OptionError

EFFORT = 10
# The clock stops the search between steps, and the longest takes several times as long as reading the file.
RESERVED_READS = 8
SEARCH_SHARE = 0.9


class SerializedProblem(NamedTuple):
    """A problem with the file's id for each of its classes and choices."""

    problem: Problem
    class_ids: list[str]
    node_ids: list[list[str]]


def solve_json(path: str | os.PathLike[str], seconds: float = 60) -> dict[str, str]:
    """The id of the chosen node for each class that the file's `root_eclasses` need.

    Returns the best selection found within `seconds`. Reading the file and finding a first
    selection always run to their end.
    """
    if not seconds >= 0:
        raise OptionError(f"seconds must be 0 or more, not {seconds}")
    started = time.monotonic()
    problem, class_ids, node_ids = read_json(path)
    seconds_left = max(0.0, seconds * SEARCH_SHARE - RESERVED_READS * (time.monotonic() - started))
    try:
        picks = select(problem, effort=EFFORT, seconds=seconds_left)
    except OptionError as error:
        raise OptionError(f"{path}: {error} (classes count from 0 in the order of the file)") from error
    return {class_ids[c]: node_ids[c][pick] for c, pick in picks.items()}


def read_json(path: str | os.PathLike[str]) -> SerializedProblem:
    """Read an e-graph, leaving out its subsumed nodes."""
    try:
        document = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"cannot read {path} as JSON: {error}") from error
    try:
        nodes = document["nodes"]
        class_ids = list(dict.fromkeys(node["eclass"] for node in nodes.values()))
        number = {class_id: c for c, class_id in enumerate(class_ids)}
        choices: list[list[Choice]] = [[] for _ in class_ids]
        node_ids: list[list[str]] = [[] for _ in class_ids]
        for node_id, node in nodes.items():
            if not node.get("subsumed"):
                children = tuple(number[nodes[child]["eclass"]] for child in node.get("children", ()))
                choices[number[node["eclass"]]].append(Choice(float(node.get("cost", 1)), children))
                node_ids[number[node["eclass"]]].append(node_id)
        roots = [number[class_id] for class_id in document["root_eclasses"]]
    except KeyError as error:
        raise OptionError(f"{path} is not a serialized e-graph: {error} is missing") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise OptionError(f"{path} is not a serialized e-graph: {error}") from error
    if not roots:
        raise OptionError(f"{path} lists no class in root_eclasses")
    return SerializedProblem(Problem(choices, roots), class_ids, node_ids)
