"""Build a row's prompt or completion from the columns in --prompt_columns and --completion_columns."""

from collections.abc import Iterable

from trainer.data.readers.rows import Cell, Cells, column_key
from trainer.errors import UsageError, nearest

FLAGS = {"prompt": "prompt_columns", "completion": "completion_columns"}


class Composer:
    """A side is "prompt" or "completion"."""

    def __init__(self, prompt_columns: tuple[str, ...], completion_columns: tuple[str, ...]) -> None:
        given = {"prompt": prompt_columns, "completion": completion_columns}
        self.columns = {side: names for side, names in given.items() if names}
        self._by_key = {side: {column_key(name): name for name in names} for side, names in self.columns.items()}
        self._spellings: dict[str, str] = {}  # By key: how the data first spelled the column.
        for side, names in self.columns.items():
            if len(self._by_key[side]) < len(names):
                raise UsageError(f"--{FLAGS[side]} names a column twice. Keep one.")
        for name in prompt_columns:
            if column_key(name) in self._by_key.get("completion", ()):
                raise UsageError(
                    f"'{name}' is in --prompt_columns and --completion_columns, which gives the answer away."
                )

    def compose(self, row: Cells) -> tuple[Cells, list[str]]:
        """Return the sides that this row has columns for, and those columns. Another source may have none."""
        row_names = {column_key(name): name for name in row}
        sides = {}
        used: list[str] = []
        for side, wanted in self._by_key.items():
            present = {key: row_names[key] for key in wanted if key in row_names}
            if not present:
                continue
            for key, name in present.items():
                self._spellings.setdefault(key, name.strip())
            cells = {self._spellings.get(key, name): row.get(present.get(key, "")) for key, name in wanted.items()}
            sides[side] = _combined(cells)
            used += present.values()
        return sides, used

    def prompt_spellings(self) -> list[str]:
        return [self._spellings[key] for key in self._by_key.get("prompt", ()) if key in self._spellings]

    def is_used(self) -> bool:
        return bool(self._spellings)

    def require_both_sides(self, row: Cells) -> None:
        """Call this for a row of no known dataset format."""
        if len(self.columns) == 1 and self.compose(row)[0]:
            (missing,) = FLAGS.keys() - self.columns.keys()
            known = ", ".join(name[:40] for name in list(row)[:30])
            raise UsageError(f"No column is known to hold the {missing}. Give --{FLAGS[missing]} too, from: {known}.")

    def require_columns(self, seen: Iterable[str]) -> None:
        """Raise if no row had one of the named columns."""
        for side, wanted in self._by_key.items():
            absent = [name for key, name in wanted.items() if key not in self._spellings]
            if not absent:
                continue
            known = [name[:40] for name in seen][:30]
            message = (
                f"--{FLAGS[side]} names '{absent[0]}', and there is no such column.{nearest(absent[0], known)} "
                f"The columns: {', '.join(known)}."
            )
            if any("," in name for name in known):
                message += ' For a name with a comma, write a JSON list: \'["A, B", "C"]\'.'
            raise UsageError(message)


def _combined(cells: Cells) -> Cell:
    """One column gives its value, and several give an object."""
    if all(cell in (None, "") for cell in cells.values()):
        return ""
    return cells if len(cells) > 1 else next(iter(cells.values()))
