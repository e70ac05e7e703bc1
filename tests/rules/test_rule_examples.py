import pytest

from eopt.commands.rule_examples import read_examples, run_example
from eopt.rules.language.rulebook import BUILT_IN
from eopt.rules.language.sources import rule_files

EXAMPLES = [example for path in rule_files([BUILT_IN]) for example in read_examples(path)]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda e: f"{e.rule}:{e.place.line}")
def test_example(example):
    assert run_example(example) is None
