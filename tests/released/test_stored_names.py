"""The names that a save's pickles hold, on whatever torch. They may only be added to."""

import inspect
import pkgutil
from pathlib import Path

from nbdist.rank.image import revive

STORED = dict(
    line.split(" ", 1)
    for line in Path(__file__).with_name("stored_names.txt").read_text().splitlines()
)


def test_each_still_takes_what_was_stored():
    for name, stored in STORED.items():
        now = inspect.signature(pkgutil.resolve_name(name)).parameters
        old, given = stored.strip("()").split(), list(now.values())
        assert [each.name for each in given[: len(old)]] == old, name
        assert all(each.default is not each.empty for each in given[len(old) :]), name


def test_every_function_that_a_pickle_may_name_is_listed():
    own = (name for name, each in vars(revive).items() if inspect.getmodule(each) is revive)
    functions = {name for name in own if inspect.isfunction(getattr(revive, name))}
    assert {f"{revive.__name__}:{name}" for name in functions} <= STORED.keys()
