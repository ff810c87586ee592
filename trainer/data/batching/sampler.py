"""Which examples make up a step: a pure function of the seed and the step number."""

import math
from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from trainer.runtime.numbers import ceil_div
from trainer.settings.groups.training import BatchSettings

MOST_TOGETHER = 4  # More rows about one image would make a step one-sided.


class BatchRows(NamedTuple):
    """What the batch size counts. A row is one example, or with packing as many as fit in `max_length`."""

    examples: np.ndarray  # Their positions, in row order.
    starts: np.ndarray  # Where each row starts in `examples`, and then the end.

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    def examples_in(self, row: int) -> list[int]:
        return self.examples[self.starts[row] : self.starts[row + 1]].tolist()


def batch_rows(lengths: np.ndarray, packing: bool, max_length: int) -> BatchRows:
    if packing:
        return best_fit_decreasing(lengths, max_length)
    return BatchRows(np.arange(len(lengths)), np.arange(len(lengths) + 1))


def best_fit_decreasing(lengths: np.ndarray, capacity: int) -> BatchRows:
    """Put each example, longest first, into the fullest row that has room for it."""
    row_of = np.empty(len(lengths), dtype=np.int64)
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # Sorted. The free tokens that at least one row has.
    row_count = 0
    for example in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[example])
        best = bisect_left(rooms, length)
        if best == len(rooms):
            room = capacity
            row = row_count
            row_count += 1
        else:
            room = rooms[best]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[best]
        row_of[example] = row
        room -= length
        if not rows_by_room.setdefault(room, []):
            insort(rooms, room)
        rows_by_room[room].append(row)
    starts = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
    return BatchRows(np.argsort(row_of, kind="stable"), starts)


class Sampler:
    """Goes through all rows once in each epoch."""

    def __init__(
        self, lengths: np.ndarray, settings: BatchSettings, max_length: int, subjects: np.ndarray | None = None
    ) -> None:
        """Rows with the same of `subjects` come a few at a time, so that they share their image in one step."""
        assert settings.global_batch_size
        self.batch_size = settings.global_batch_size
        self._settings = settings
        self._rows = batch_rows(lengths, settings.packing, max_length)
        self.steps_per_epoch = ceil_div(self._rows.size, self.batch_size)
        steps_of_epochs = math.ceil(round(settings.num_train_epochs * self.steps_per_epoch, 9))
        self.steps = settings.max_steps or max(1, steps_of_epochs)
        self._subjects = None if settings.packing else subjects
        self._epoch = -1
        self._order = np.arange(self._rows.size)  # Of the rows in that epoch.

    def examples(self, step: int) -> list[int]:
        """Steps count from 1. An epoch's last batch may be short: no example is dropped or repeated to fill it."""
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        if self._settings.shuffle and epoch != self._epoch:
            self._epoch = epoch
            # Unlike Generator, RandomState promises the same stream in every numpy release.
            random = np.random.RandomState([self._settings.seed, epoch])
            self._order = random.permutation(self._rows.size)
            if self._subjects is not None:
                self._order = _in_groups(self._order, self._subjects, random)
        start = step_in_epoch * self.batch_size
        rows = self._order[start : start + self.batch_size]
        return [example for row in rows for example in self._rows.examples_in(row)]

    def uses(self) -> np.ndarray:
        """How often the run trains on each example."""
        epochs, extra_steps = divmod(self.steps, self.steps_per_epoch)
        uses = np.full(len(self._rows.examples), epochs)
        for step in range(self.steps - extra_steps + 1, self.steps + 1):
            uses[self.examples(step)] += 1
        return uses

    def spread(self, count: int = 8) -> np.ndarray:
        """Up to `count` examples from all over the first epoch. A run scores them before and after training."""
        steps = np.linspace(1, min(self.steps, self.steps_per_epoch), count).round().astype(int)
        picked = []
        for number, step in enumerate(steps.tolist()):
            examples = self.examples(step)
            picked.append(examples[number % len(examples)])
        return np.unique(picked)


def _in_groups(order: np.ndarray, subjects: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    by_subject = order[np.argsort(subjects[order], kind="stable")]
    sorted_subjects = subjects[by_subject]
    places = np.arange(len(order)) - np.searchsorted(sorted_subjects, sorted_subjects)  # Among its subject's rows.
    groups = np.cumsum(places % MOST_TOGETHER == 0) - 1
    return by_subject[np.argsort(random.permutation(groups[-1] + 1)[groups], kind="stable")]


class ConversationSampler(Sampler):
    """Draws whole conversations, so that their examples meet in one step and share their prefix."""

    def __init__(self, conversations: Sampler, conversation_of: np.ndarray) -> None:
        """`conversations` draws their numbers, and `conversation_of` has each example's."""
        self.batch_size = conversations.batch_size
        self.steps = conversations.steps
        self.steps_per_epoch = conversations.steps_per_epoch
        self._conversations = conversations
        self._conversation_of = conversation_of
        self._starts = np.searchsorted(conversation_of, np.arange(conversation_of[-1] + 2))

    def examples(self, step: int) -> list[int]:
        examples: list[int] = []
        for conversation in self._conversations.examples(step):
            examples.extend(range(self._starts[conversation], self._starts[conversation + 1]))
        return examples

    def uses(self) -> np.ndarray:
        return self._conversations.uses()[self._conversation_of]
