"""Checks of the numbers that users give as options. With `optional`, None passes too."""

from retinue.kernel import UsageError


def check_count(name: str, value: object, *, least: int = 1, optional: bool = False) -> None:
    if not ((optional and value is None) or (type(value) is int and value >= least)):
        raise _refusal(name, value, f"a whole number, {least} or more", optional)


def check_seconds(name: str, value: object, *, optional: bool = False) -> None:
    if not ((optional and value is None) or (isinstance(value, int | float) and value > 0)):
        raise _refusal(name, value, "seconds above 0", optional)


def _refusal(name: str, value: object, wanted: str, optional: bool) -> UsageError:
    return UsageError(f"{name} is {value!r}. Give {wanted}{', or None' if optional else ''}.")
