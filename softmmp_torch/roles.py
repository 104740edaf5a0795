"""What an encoder tells the later links about each of its features."""

import enum


class Role(enum.IntEnum):
    VALUE = 0
    """A measure. A gap in it is imputed."""
    MARKED = 1
    """A measure whose gaps another feature marks, so that the network has learned what they mean."""
    AUXILIARY = 2
    """The network sees it, but it can make no input unfamiliar: a gap's mark, or a part of a date."""
    CODE = 3
    """A category's number, or -1. Each fold replaces it by what its own labels say of that category."""
    EMBEDDING = 4
    """All of these share their units."""
