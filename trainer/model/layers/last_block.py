"""No later layer reads the last block's output, so a token that needs no logits needs only its key and value there."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.model import structure
from trainer.model.layers.fused import FusedAttention, FusedMLP, scattered


def skip_unread_tokens(model: PreTrainedModel) -> None:
    """Their outputs are left as zeros. This takes a block of fused layers, which are known to keep tokens apart."""
    blocks = list(structure.blocks(model).values())
    parts: dict[type, Any] = {type(part): part for part in blocks[-1].children()} if blocks else {}
    if FusedAttention not in parts or FusedMLP not in parts:
        return
    attention = parts[FusedAttention]
    attention.is_last = True

    # Hooks, so that tiling cuts up only the rows that are left.
    def gather(_mlp: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        read = attention.read_rows
        return x if read is None else x.index_select(1, read.indices)

    def scatter(_mlp: nn.Module, _inputs: tuple[Tensor], output: Tensor) -> Tensor:
        read = attention.read_rows
        return output if read is None else scattered(output, read)

    parts[FusedMLP].register_forward_pre_hook(gather)
    parts[FusedMLP].register_forward_hook(scatter)
