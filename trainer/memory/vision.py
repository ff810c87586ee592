"""What a vision tower takes, on top of every step's peak."""

import numpy as np

from trainer.data.dataset import Dataset
from trainer.memory.estimate import RunMemory
from trainer.memory.footprint import FP32
from trainer.memory.peak import Uses
from trainer.memory.strategy import MICRO_BATCH_TOKENS
from trainer.model import structure
from trainer.model.loading import load, towers
from trainer.model.loading.source import ModelSource

LONGEST_EXAMPLES = 16  # The largest image is looked for in these.
STATES_PER_BLOCK = 8  # Of the hidden size, for each patch.
MLP_STATES_PER_BLOCK = 3
CHANNELS = 3


def uses(memory: RunMemory, dataset: Dataset, source: ModelSource) -> Uses:
    assert dataset.formatter.images
    family = dataset.formatter.images.family
    config = family.vision
    width = memory.setup.dtype.itemsize
    pixels = FP32 * CHANNELS * config.patch_size**2
    in_one_block = width * (STATES_PER_BLOCK * config.hidden_size + MLP_STATES_PER_BLOCK * config.intermediate_size)
    of_largest = (pixels + in_one_block) * family.patches_per_token * _most_image_tokens(dataset)
    if not memory.settings.train_vision:
        modules = towers.for_images(load.meta_model(source, kept="vision")).values()
        return {"vision tower": width * sum(map(structure.parameter_count, modules)) + of_largest}
    # The method counts the weights. A micro-batch keeps each block's input for all its images, and recomputes the rest.
    size = memory.settings.micro_batch_tokens or MICRO_BATCH_TOKENS[memory.device.kind].usual
    patches = family.patches_per_token * memory.workload.extremes(size).tokens
    blocks = getattr(config, "depth", None) or config.num_hidden_layers
    return {"vision tower": patches * (pixels + width * blocks * config.hidden_size) + 2 * of_largest}


def _most_image_tokens(dataset: Dataset) -> int:
    most = 0
    for examples in (dataset.train, dataset.held_out):
        for position in np.argsort(examples.lengths)[-LONGEST_EXAMPLES:]:
            ids = examples[position].ids
            most = max(most, np.unique(ids[ids < 0], return_counts=True)[1].max(initial=0))
    return int(most)
