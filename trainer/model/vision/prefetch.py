"""Decode and preprocess images in threads, a few ahead of the tower."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from trainer.data.images import decoding
from trainer.data.images.families import PixelInputs
from trainer.data.images.processor import ImageProcessor
from trainer.runtime import processes

AHEAD = 8  # Images. One may take 100 MB as pixel values.


class Prefetcher:
    def __init__(self, processor: ImageProcessor, is_needed: Callable[[int], bool]) -> None:
        self._processor = processor
        self._is_needed = is_needed
        self._threads = ThreadPoolExecutor(min(AHEAD, max(1, processes.usable_cores() - 1)))
        self._waiting: deque[int] = deque()
        self._started: dict[int, Future[PixelInputs]] = {}

    def expect(self, image_ids: Iterable[int]) -> None:
        """These come next, in this order. They replace those that were expected before."""
        expected = dict.fromkeys(image_ids)
        for image_id in self._started.keys() - expected.keys():
            self._started.pop(image_id).cancel()
        self._waiting = deque(expected)
        self._start_more()

    def take(self, image_id: int) -> PixelInputs:
        started = self._started.pop(image_id, None)
        if image_id in self._waiting:
            self._waiting.remove(image_id)
        self._start_more()
        return started.result() if started else self._preprocess(image_id)

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < AHEAD:
            image_id = self._waiting.popleft()
            if image_id not in self._started and self._is_needed(image_id):
                self._started[image_id] = self._threads.submit(self._preprocess, image_id)

    def _preprocess(self, image_id: int) -> PixelInputs:
        return self._processor.family.preprocess(decoding.decode(self._processor.library[image_id]))
