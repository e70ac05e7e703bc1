"""The docs' examples run, their links lead somewhere, and their tables list what the code has."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import typer.main

import eopt
from benchmarks import recipes, synthetic
from benchmarks.backends import page as back_ends
from benchmarks.page import BLOCK
from eopt.cli import main
from eopt.cli.commands import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """Each with its language, and the file that the text before it says to save it as."""
    return re.findall(r"(?:as `(\S+)`:\n\n)?```(sh|python|toml)\n(.*?)```", text_of(page), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "model.onnx" in str(blocks(page)) and page != recipes.PAGE],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    synthetic.merged_dims(Path("model.onnx"))
    for name, language, code in blocks(page):
        if name:
            Path(name).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, {"__name__": "__main__"})
        for command in re.findall(r"^eopt .*", code, re.MULTILINE):
            monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
            with pytest.raises(SystemExit) as stop:
                main()
            assert stop.value.code == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_every_recipe_has_a_make_target_and_the_files_that_it_reads():
    headings = re.findall(r"^## (.*)", text_of(recipes.PAGE), re.MULTILINE)
    assert headings == [recipe.heading for recipe in recipes.RECIPES.values()]
    for name, recipe in recipes.RECIPES.items():
        assert f"recipe-{name}" in text_of("Makefile")
        read = re.findall(r"eopt extract (\S+)", str(recipes.blocks(recipe.heading)))
        assert set(read) == recipe.files.keys()


def test_every_flag_of_extract_is_described():
    text = text_of("docs/usage.md")
    for option in typer.main.get_command(app).commands["extract"].params[1:]:
        assert any(f"`{flag}" in text for flag in (*option.opts, *option.secondary_opts)), option.name


def test_the_weights_are_documented_with_their_defaults():
    documented = re.findall(r"^\| `(\w+)` \| ([0-9.]+) \|", text_of("docs/cost-models.md"), re.MULTILINE)
    assert {name: float(value) for name, value in documented} == {
        name: value for name, value in eopt.MemoryCost() if isinstance(value, int | float)
    }


def test_each_back_end_has_its_flags_cost_files_and_table():
    text = text_of(back_ends.PAGE)
    assert {found[1] for found in BLOCK.finditer(text)} == {"setup", *back_ends.TABLES}
    flags = [flag for name in back_ends.TABLES for flag in back_ends.flags_for(name, text)]
    assert {flag for flag in flags if flag.endswith(".toml")} == back_ends.cost_files(text).keys()
