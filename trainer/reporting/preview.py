"""Show tokenized examples: as JSON rows, or as text with the trained tokens marked."""

import itertools
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.images import decoding
from trainer.data.images.image import ids_among
from trainer.data.store.examples import Examples, Tokens
from trainer.data.store.kinds import LabelledCompletions, PreferencePairs, Prompts
from trainer.data.templates.formatter import Formatter
from trainer.runtime import console, streams
from trainer.runtime.numbers import ceil_div

GREEN = "\x1b[32m"
DIM = "\x1b[2m"
RESET = "\x1b[0m"
BINS = 8
BAR_WIDTH = 40


def json_row(dataset: Dataset, index: int) -> dict[str, Any]:
    examples = dataset.train
    described = partial(_described, dataset)
    if isinstance(examples, Prompts):
        return described(_prompt(examples, index))
    if isinstance(examples, PreferencePairs):
        return {
            "chosen": described(examples.chosen[index]),
            "rejected": described(examples.rejected[index]),
        }
    if isinstance(examples, LabelledCompletions):
        return {**described(examples[index]), "label": bool(examples.is_good[index])}
    return described(examples[index])


def _described(dataset: Dataset, sequence: Tokens) -> dict[str, Any]:
    processor = dataset.formatter.images
    if not (processor and (images := _images(dataset, sequence))):
        return {"input_ids": sequence.ids.tolist(), "labels": sequence.labels}
    ids = processor.with_placeholders(sequence.ids)
    return {"input_ids": ids.tolist(), "labels": sequence.labels, "images": images}


def _images(dataset: Dataset, sequence: Tokens) -> list[dict[str, Any]]:
    described = []
    for image in map(dataset.image, ids_among(sequence.ids)):
        assert dataset.formatter.images
        width, height = decoding.size_of(image)
        file = console.with_urls(str(image.source)) if isinstance(image.source, Path) else None
        tokens = dataset.formatter.images.expansion(image).tokens
        described.append({"file": file, "width": width, "height": height, "tokens": tokens})
    return described


def _prompt(prompts: Prompts, index: int) -> Tokens:
    """None of its tokens train: only sampled completions do."""
    ids = prompts.prompt(index)
    return Tokens(ids, np.zeros(len(ids), dtype=bool))


def print_json(dataset: Dataset, count: int) -> None:
    for index in range(count):
        if streams.reader_closed():
            break
        console.result_json(json_row(dataset, index))
    console.say(dataset.summary())


def print_text(dataset: Dataset, count: int) -> None:
    """Print the first `count` examples of each source, then the lengths and the counts of all."""
    examples = dataset.train
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    console.result("Trained tokens are green." if coloured else "Trained tokens are inside ⟦ ⟧.")
    for title, index in _first_of_each_source(dataset, count):
        if streams.reader_closed():
            break
        for suffix, sequence in _sequences(examples, index).items():
            trained = int(sequence.trained.sum())
            console.result(f"\n--- {title}{suffix}: {len(sequence.ids):,} tokens, {trained:,} trained")
            print(_marked(sequence, dataset.formatter, coloured))
            for image in _images(dataset, sequence):
                size = f"{image['width']}x{image['height']} pixels, {image['tokens']:,} tokens"
                console.result(f"--- image {image['file'] or 'in the row'}: {size}")
        if isinstance(examples, Prompts) and dataset.originals:
            console.result(f"--- its reference: {dataset.originals.of(examples, index).reference or '(none)'}")
    console.result(f"\nLengths in tokens:\n{_histogram(examples.lengths)}\n\n{dataset.summary()}")


def _first_of_each_source(dataset: Dataset, count: int) -> Iterator[tuple[str, int]]:
    """The title and the index of each example to show."""
    by_source = dataset.by_source(dataset.train) or {"": np.arange(count)}
    for source, indices in by_source.items():
        prefix = f"{source}, " if source else ""
        for number, index in enumerate(indices[:count], 1):
            yield f"{prefix}example {number}", index


def _sequences(examples: Examples, index: int) -> dict[str, Tokens]:
    """An example's sequences, by what their titles end with."""
    if isinstance(examples, Prompts):
        return {", the prompt": _prompt(examples, index)}
    if isinstance(examples, PreferencePairs):
        return {", chosen": examples.chosen[index], ", rejected": examples.rejected[index]}
    if isinstance(examples, LabelledCompletions):
        label = "good" if examples.is_good[index] else "bad"
        return {f", {label}": examples[index]}
    return {"": examples[index]}


def _marked(sequence: Tokens, formatter: Formatter, coloured: bool) -> str:
    """A run of an image's tokens is shown as one."""
    is_repeat = (sequence.ids < 0) & (np.diff(sequence.ids, prepend=0) == 0)
    sequence = Tokens(sequence.ids[~is_repeat], sequence.trained[~is_repeat])
    pieces = []
    end = 0
    shown_characters = 0
    for is_trained, span in itertools.groupby(sequence.trained):
        end += len(list(span))
        # Decoding a span alone would lose its leading space with some tokenizers.
        so_far = formatter.decode(sequence.ids[:end].tolist(), clean_up_tokenization_spaces=False)
        if end < len(sequence.ids):
            so_far = so_far.rstrip("\ufffd")  # The rest of this character comes with the next token.
        text = console.printable(console.redact(so_far[shown_characters:]))
        shown_characters = len(so_far)
        if coloured:
            pieces.append(f"{GREEN if is_trained else DIM}{text}{RESET}")
        else:
            pieces.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(pieces)


def _histogram(lengths: np.ndarray) -> str:
    shortest = int(lengths.min())
    width = ceil_div(int(lengths.max()) - shortest + 1, BINS)
    counts = np.bincount((lengths - shortest) // width).tolist()
    rows = []
    for index, count in enumerate(counts):
        low = shortest + index * width
        bar = "█" * ceil_div(count * BAR_WIDTH, max(counts))
        rows.append((f"{low:>7,} to {low + width - 1:,}", f"{count:>9,}", bar))
    return console.table(rows)
