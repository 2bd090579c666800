import pytest

from nbdist import OptionError
from nbdist.options.expression import DIFF_OPTIONS, read_expression, split_expression
from nbdist.options.parser import read_keywords


@pytest.mark.parametrize(
    "expression",
    ["-x", "a - -b", "a --b", "{x}", r"'it\'s  $x --ranks 0'", "x # --ranks 0", "f(a --ranks)"],
)
def test_an_expression_stays_as_typed_with_options_on_either_side(expression):
    assert split_expression(expression, DIFF_OPTIONS) == (expression, "")
    after = "" if "#" in expression else " --atol 1 # why"
    line = f"--ranks '0, 1' --rtol=1e-3 {expression}{after}"
    assert split_expression(line, DIFF_OPTIONS) == (
        expression,
        f"--ranks '0, 1' --rtol=1e-3{after}",
    )


def test_a_misspelt_option_is_not_taken_for_python():
    assert split_expression("x --rank 0", DIFF_OPTIONS) == ("x", " --rank 0")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("x = 1", "is a statement"),
        ("import os", "is a statement"),
        ("f(", "SyntaxError"),
        ("await x", "SyntaxError"),
        ("x\0", "SyntaxError"),
        ("(" * 5000, "SyntaxError"),
        ("x" * 100_001, "are the most"),
        (" ", "needs an expression"),
        (3, "as text"),
    ],
    ids=lambda each: repr(each)[:20],
)
def test_what_is_no_expression_is_refused(text, said):
    with pytest.raises(OptionError, match=said):
        read_expression(text, "show")


@pytest.mark.parametrize("tolerance", [-1, "nan", "inf", "much", True])
def test_a_tolerance_is_a_number_from_zero(tolerance):
    with pytest.raises(OptionError, match="--rtol takes a number"):
        read_keywords({"rtol": tolerance}, DIFF_OPTIONS)
