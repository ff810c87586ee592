"""No later layer reads the last block's output, so a token that needs no logits needs only its key and value there."""

import sys
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.model import structure
from trainer.model.layers.fused import FusedAttention, FusedMLP, scattered


def skip_unread_tokens(model: PreTrainedModel, tile_above: int | None = None) -> None:
    """Their outputs are left as zeros. This takes a block of fused layers, which are known to keep tokens apart.

    A micro-batch that is tiled has no memory for copies of its rows, so it is computed whole.
    """
    blocks = list(structure.blocks(model).values())
    parts: dict[type, Any] = {type(part): part for part in blocks[-1].children()} if blocks else {}
    if FusedAttention not in parts or FusedMLP not in parts:
        return
    if any(isinstance(part, nn.Dropout) and part.p for part in blocks[-1].modules()):
        return  # Fewer rows would draw other masks than peft's layers do.
    attention = parts[FusedAttention]
    attention.skips_up_to = tile_above or sys.maxsize

    def gather(_mlp: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        read = attention.read_rows
        return x if read is None else x.index_select(1, read.indices)

    def scatter(_mlp: nn.Module, _inputs: tuple[Tensor], output: Tensor) -> Tensor:
        read = attention.read_rows
        return output if read is None else scattered(output, read)

    parts[FusedMLP].register_forward_pre_hook(gather)
    parts[FusedMLP].register_forward_hook(scatter)
