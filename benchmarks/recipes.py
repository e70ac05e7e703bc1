"""Runs the sections of docs/recipes.md as they are written: `python -m benchmarks.recipes [NAME...]`."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import onnx

from benchmarks.exporters import run_python
from benchmarks.shipped import GENAI
from benchmarks.workloads import WORKLOADS

PAGE = Path(__file__).parent.parent / "docs" / "recipes.md"


class Recipe(NamedTuple):
    """The heading of its section, and the workload behind each file that it starts from."""

    heading: str
    files: dict[str, str]


RECIPES = {
    "optimum": Recipe("After Optimum", {"decoder.onnx": "smollm2_kv", "fused.onnx": "minilm_fused"}),
    "quantizers": Recipe(
        "After the quantizers",
        {"static.onnx": "minilm_qdq", "dynamic.onnx": "minilm_q8", "int4.onnx": "smollm2_kv_q4"},
    ),
    "genai": Recipe("After the genai builder", {"built/model.onnx": "smollm2_genai"}),
    "web": Recipe("For the web", {"encoder.onnx": "minilm"}),
}


def blocks(heading: str) -> list[tuple[str, str, str]]:
    """Each with the file that the text before it says to save it as, and its language."""
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"(?:as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", section, re.DOTALL)


def _place(source: Path, target: Path) -> None:
    """A model that has a client gets the client's whole folder."""
    if (client := source.with_suffix(".client")).exists():
        shutil.copytree(client, target.parent)
        onnx.save(onnx.load(source), target, save_as_external_data=True, location=f"{target.name}.data")
    else:
        shutil.copyfile(source, target)


def run(recipe: Recipe) -> None:
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        for file, workload in recipe.files.items():
            _place(WORKLOADS[workload].path(), Path(folder, file))
        for name, language, code in blocks(recipe.heading):
            if name:
                Path(folder, name).write_text(code, encoding="utf-8")
            elif language == "python":
                run_python(GENAI, "-c", code, folder=folder)
            else:
                subprocess.run(["bash", "-exc", code], cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or RECIPES:
        run(RECIPES[chosen])
        print(f"The recipe {chosen} works.")
