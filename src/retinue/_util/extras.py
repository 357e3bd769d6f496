"""The error for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from retinue.kernel import UsageError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of `feature`, which begins the error's sentence, as in "Serving A2A"."""
    try:
        yield
    except ImportError as error:
        raise UsageError(
            f"{feature} needs the {extra} extra ({error}). "
            f"In Retinue's checkout, run: pip install '.[{extra}]'"
        ) from error
