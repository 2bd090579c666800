"""Characters that come with text pasted from a document, and look like those that were meant."""

from __future__ import annotations

import unicodedata

from nbdist.errors import OptionError

# What word processors put in place of hyphens and quotes.
_LOOKALIKES = (
    "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"
    "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb\u2032\u2033"
)


def misleads(character: str) -> bool:
    """Whether it passes for a hyphen or a quote, or cannot be seen at all."""
    return character in _LOOKALIKES or unicodedata.category(character) == "Cf"


def first_pasted(text: str) -> str | None:
    """The first character that misleads, or that passes for a space."""
    odd = (c for c in text if misleads(c) or (c != " " and unicodedata.category(c) == "Zs"))
    return next(odd, None)


def pasted_error(character: str, holder: str = "The options contain") -> OptionError:
    return OptionError(
        f"{holder} {unicodedata.name(character, 'a character')} (U+{ord(character):04X}), "
        "which comes with text pasted from a document.\n"
        "Type them again with plain hyphens, plain spaces and straight quotes."
    )
