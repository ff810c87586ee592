"""Which examples are held out. A hash of the prompt decides, so equal prompts stay together and edits move few rows."""

import numpy as np
import xxhash

from trainer.data.formats import asking
from trainer.data.formats.examples import Pretokenized, PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.errors import UsageError

NO_PROMPTS = np.empty(0, dtype=np.uint64)
SYSTEM_BITS = 24  # A hash's lowest bits stand for the system message, and the others for the rest of the prompt.
SYSTEM_MASK = np.uint64((1 << SYSTEM_BITS) - 1)
QUESTION_MASK = ~SYSTEM_MASK


def prompt_hash(example: object) -> int | None:
    """Hash what a row says before its last completion, whatever the template. None if it has no prompt."""
    if isinstance(example, Pretokenized):
        length = example.trained.find(1)
        return xxhash.xxh3_64_intdigest(example.ids[:length].tobytes()) if length > 1 else None
    if isinstance(example, PromptCompletion):
        system = example.system.strip()
        question = example.question.strip()
    elif isinstance(example, Chat):
        messages = asking.prompt_messages(example)
        system = "\0".join(message["content"].strip() for message in messages if message["role"] == "system")
        question = "\0".join(message["content"].strip() for message in messages if message["role"] != "system")
    else:
        return None
    if not (system or question):
        return None
    if example.images:  # Then the rows about one image are neighbours in the split's order, and stay together.
        system += question
        question = "".join(image.mark for image in example.images)
    high_bits = _hash(question or system) >> SYSTEM_BITS << SYSTEM_BITS
    low_bits = _hash(system) >> (64 - SYSTEM_BITS)
    return high_bits | low_bits


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def with_any_system_message(seen: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """Add to `seen` those of `prompts` that differ from a seen one only in their system message."""
    has_seen_question = np.isin(prompts & QUESTION_MASK, seen & QUESTION_MASK)
    return np.union1d(seen, prompts[has_seen_question])


def count_of(size: float, examples: int) -> int:
    """`size` is a count, or below 1 a share of the examples."""
    count = int(size) if size >= 1 else max(1, round(size * examples))
    if count >= examples:
        raise UsageError(f"--val_set_size {size:g} leaves none of the {examples} examples to train on. Lower it.")
    return count


def by_prompt(prompts: np.ndarray, count: int, seed: int, sources: list[np.ndarray], seen: np.ndarray) -> np.ndarray:
    """A mask of about `count` examples. Each source keeps a prompt to train on, and no prompt in `seen` is held out.

    `prompts` has each example's hash, and `sources` the positions of each source's examples.
    """
    keys = _sort_keys(prompts, seed)
    is_eligible = ~np.isin(prompts, seen)
    for source in sources:
        if is_eligible[source].all():
            is_eligible &= keys != _key_to_keep(keys[source], count)
    is_held_out = np.zeros(len(prompts), dtype=bool)
    for source, quota in zip(sources, _quotas(count, sources), strict=True):
        candidates = keys[source][is_eligible[source] & ~is_held_out[source]]
        missing = quota - int(is_held_out[source].sum())
        is_held_out |= np.isin(keys, _lowest_keys(candidates, missing))
    return is_held_out


def by_position(examples: int, count: int, seed: int, sources: list[np.ndarray]) -> np.ndarray:
    """The mask under `Legacy.SPLIT_BY_POSITION`: a seeded shuffle of the positions."""
    is_held_out = np.zeros(examples, dtype=bool)
    order = np.random.RandomState(seed).permutation(examples)
    for source, quota in zip(sources, _quotas(count, sources), strict=True):
        is_held_out[order[np.isin(order, source)][:quota]] = True
    return is_held_out


def _sort_keys(prompts: np.ndarray, seed: int) -> np.ndarray:
    """A seeded order in which prompts with the same question are neighbours."""
    question_keys = _scrambled(prompts & QUESTION_MASK, seed) & QUESTION_MASK
    system_keys = _scrambled(prompts, seed) & SYSTEM_MASK
    return question_keys | system_keys


def _scrambled(hashes: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's finalizer."""
    values = hashes ^ np.uint64(xxhash.xxh3_64_intdigest(str(seed).encode()))
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _key_to_keep(keys: np.ndarray, count: int) -> np.uint64:
    """The prompt that stays in training: one with more than `count` examples, or else the last in the order."""
    distinct, sizes = np.unique(keys, return_counts=True)
    return distinct[sizes.argmax()] if sizes.max() > count else distinct[-1]


def _lowest_keys(keys: np.ndarray, count: int) -> np.ndarray:
    """The lowest keys whose examples add up to at most `count`, or the smallest group if every one is larger."""
    distinct, sizes = np.unique(keys, return_counts=True)
    taken = []
    room = count
    for position, size in enumerate(sizes):
        if room <= 0:
            break
        if size <= room:
            taken.append(position)
            room -= size
    if count > 0 and len(sizes) and not taken:
        taken.append(int(sizes.argmin()))
    return distinct[taken]


def _quotas(count: int, sources: list[np.ndarray]) -> list[int]:
    """In a mix, every source that can spare an example gives one. The rest go by the sources' sizes."""
    if len(sources) == 1:
        return [count]
    sizes = [len(source) for source in sources]
    quotas = [0] * len(sources)
    for _ in range(min(count, sum(sizes) - len(sizes))):
        can_spare = (index for index, size in enumerate(sizes) if quotas[index] < size - 1)
        quotas[min(can_spare, key=lambda index: quotas[index] / sizes[index])] += 1
    return quotas
