"""A plain function delegates to a name that the crew does not have."""

from functools import partial

from retinue.testing import delegate

CREW = {"researcher": {"default": "Tides follow the moon."}, "writer": {"default": "An article"}}


def publish(author):
    return delegate(author, delegate("researcher", "Why are there tides?"))


broken, mended = partial(publish, "author"), partial(publish, "writer")
