"""Keeping error messages short, whatever they quote."""

from collections.abc import Iterator
from contextlib import contextmanager

LONGEST_MESSAGE = 500


def shortened(text: str, length: int = 60) -> str:
    """Without its middle, if need be: a message starts with the cause, and ends with advice."""
    half = (length - 5) // 2
    return text if len(text) <= length else f"{text[:half]} ... {text[-half:]}"


def quoted(value: object, length: int = 60) -> str:
    return shortened(repr(value), length)


@contextmanager
def short_errors() -> Iterator[None]:
    """Around calls of other libraries, whose messages may print the whole input."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if len(message := str(error)) <= LONGEST_MESSAGE:
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(shortened(message, LONGEST_MESSAGE)) from None
