"""Expand each image's mark to the model's own tokens, and then give those that the tower fills the image's id."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence

import numpy as np

from trainer.data.images import image
from trainer.data.images.image import Image
from trainer.data.images.processor import ImageProcessor
from trainer.data.readers.rows import BadRowError
from trainer.data.templates.masks import Rendered, Span


def expand(rendered: Rendered, images: Mapping[int, Image], processor: ImageProcessor) -> Rendered:
    """This comes before tokenizing, as in the model's processor: Gemma's line breaks merge with those around them."""
    marks = list(image.MARK.finditer(rendered.text))
    if not images.keys() >= set(map(image.id_in, marks)):
        raise BadRowError(f"its text has the reserved characters {image.MARK_START!a}. Remove them")
    expansions = [processor.expansion(images[image.id_in(mark)]) for mark in marks]
    ends = [mark.end() for mark in marks]
    growth = np.cumsum([0, *(len(new.text) - len(old[0]) for new, old in zip(expansions, marks, strict=True))]).tolist()

    def moved(spans: Sequence[Span]) -> list[Span]:
        return [
            (start + growth[bisect_right(ends, start)], end + growth[bisect_right(ends, end)]) for start, end in spans
        ]

    remaining = iter(expansions)
    return rendered._replace(
        text=image.MARK.sub(lambda _: next(remaining).text, rendered.text),
        completions=moved(rendered.completions),
        prompt_texts=moved(_without(rendered.prompt_texts, [mark.span() for mark in marks], rendered.text)),
        trained_elsewhere=moved(rendered.trained_elsewhere),
        earlier=[expand(earlier, images, processor) for earlier in rendered.earlier],
        images=[(image.id_in(mark), expansion.tokens) for mark, expansion in zip(marks, expansions, strict=True)],
    )


def _without(texts: Sequence[Span], images: Sequence[Span], whole: str) -> list[Span]:
    """The parts of the row's texts that may be cut. Beside an image, a template may have put control tokens there."""
    parts = []
    for start, end in texts:
        inside = [span for span in images if start <= span[0] < end]
        edges = [start, *(edge for span in inside for edge in span), end]
        for first, last in reversed(list(zip(edges[::2], edges[1::2], strict=True))):
            if first != start and whole.startswith("<|", first):
                first = whole.index("|>", first) + 2
            if last != end and whole.endswith("|>", 0, last):
                last = whole.rindex("<|", 0, last)
            if first < last:
                parts.append((first, last))
    return parts


def with_ids(tokens: Sequence[int], images: Sequence[tuple[int, int]], token_id: int) -> tuple[np.ndarray, list[Span]]:
    """Also return each image's span of tokens. If `tokens` ends inside an image, all of that image is left out."""
    ids = np.array(tokens, dtype=np.int64)
    places = np.flatnonzero(ids == token_id)
    spans: list[tuple[int, int]] = []
    for image_id, count in images:
        filled = places[:count]
        places = places[count:]
        if len(filled) < count:
            return ids[: filled[0]] if len(filled) else ids, spans
        ids[filled] = image_id
        spans.append((int(filled[0]), int(filled[-1]) + 1))
    return ids, spans
