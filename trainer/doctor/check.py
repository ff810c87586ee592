"""One row of the doctor's table."""

from collections.abc import Callable
from dataclasses import dataclass

from trainer.errors import CommandError, Stopped, first_line


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str | None = None


class FailedError(CommandError):
    """What a check found wrong, with a fix of its own where the usual one doesn't apply."""

    def __init__(self, detail: str, fix: str | None = None) -> None:
        super().__init__(detail)
        self.fix = fix


def attempt(name: str, work: Callable[[], str], fix: str) -> Check:
    """`work` returns what it saw, or raises."""
    try:
        return Check(name, True, work())
    except Stopped:
        raise
    except FailedError as error:
        return Check(name, False, str(error), error.fix or fix)
    except Exception as error:  # A broken machine can raise anything, and the other checks must still run.
        return Check(name, False, f"{type(error).__name__}: {first_line(error)}", fix)
