"""The ways a command can end early, each with the exit code that tells a scheduler what to do."""

import difflib
from collections.abc import Iterable


class CommandError(Exception):
    """A failure with a message for the user and no traceback. Worth a few retries."""

    exit_code = 1


class UsageError(CommandError):
    """Bad settings or data."""

    exit_code = 2


class TrainingError(CommandError):
    """The run diverged or ran out of memory."""

    exit_code = 3


class CheckError(CommandError):
    """`eval` missed a threshold, or `verify` found a difference."""

    exit_code = 4


class Stopped(CommandError):
    """A signal or a time limit ended the command, and nothing is lost."""

    exit_code = 75


class LostPeerError(CommandError):
    """Another rank went away."""


def nearest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the closest choice, or nothing if none is close."""
    match = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.55)
    return f" Did you mean {prefix}{match[0]}?" if match else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
