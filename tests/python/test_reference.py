"""The docstrings, and the page that is written from them."""

import doctest

import pytest
import reference
import torch

import fusegrad
import ops

FUNCTIONS = {name: each for name, each in reference.public().items() if "nn." not in name}


def test_the_page_is_up_to_date():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `make reference`"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_has_a_sample_that_gives_what_it_shows(name):
    names = {"torch": torch, "fusegrad": fusegrad}
    sample = doctest.DocTestParser().get_doctest(FUNCTIONS[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(sample)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("name", sorted({each.function for each in ops.FUNCTIONS}))
def test_each_operator_has_its_formula_and_shapes(name):
    text = FUNCTIONS[name].__doc__
    assert "Shapes: " in text
    assert any(" = " in each for each in text.partition("Shapes: ")[0].split("\n\n")[1:])
