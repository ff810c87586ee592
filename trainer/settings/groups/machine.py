"""Workers, nodes, sharding and kernels."""

from typing import Literal

from pydantic import field_validator

from trainer.settings.fields import Role, SettingsGroup, flag

Kernel = Literal["norm", "gate", "rope", "loss", "delta", "experts", "decode"]


class MachineSettings(SettingsGroup):
    """Workers and memory"""

    gradient_checkpointing: bool | None = flag(
        None,
        "Recompute every layer, or none (unset: the fewest that each micro-batch needs).",
        free=True,
        roles=Role.PER_ATTEMPT,
        replaces=("recompute_layers",),
    )
    recompute_layers: int | None = flag(
        None, "Recompute exactly this many layers.", free=True, ge=0, replaces=("gradient_checkpointing",)
    )
    offload_activations: bool | None = flag(
        None,
        "Keep recomputed layers' inputs in host memory (unset: only where needed to fit the GPU).",
        free=True,
        roles=Role.NOT_REPLAYED,
    )
    tile_above: int | None = flag(
        None,
        "Tile the MLP of micro-batches with more tokens than this, or 0 for none (unset: only where needed).",
        ge=0,
        roles=Role.CHOSEN | Role.RECORD_ONLY,
    )
    fused_layers: bool = flag(
        True, "Use the fused, memory-efficient adapter, attention, norm and MLP layers where supported."
    )
    kernels: tuple[Kernel, ...] | None = flag(
        None, "Fused GPU kernels to use, or none (unset: all that pass their self-test on this GPU).", roles=Role.CHOSEN
    )
    nproc: int | None = flag(
        None, "Workers on this node (unset: every visible GPU, else 1).", "nproc_per_node", free=True, ge=1
    )
    elastic: bool = flag(False, "End on the same bits on any number of workers, even if it changes at a resume.")
    peer_timeout: float = flag(180, "Seconds of silence after which another worker counts as lost.", free=True, ge=1)
    nnodes: int = flag(1, "Nodes in the run (under srun: Slurm's).", free=True, ge=1, roles=Role.NOT_REPLAYED)
    node_rank: int | None = flag(
        None, "This node's number (unset: JOB_COMPLETION_INDEX).", free=True, ge=0, roles=Role.PER_ATTEMPT
    )
    master_addr: str | None = flag(None, "Address of node 0 (unset: MASTER_ADDR).", free=True, roles=Role.NOT_REPLAYED)
    master_port: int | None = flag(
        None, "Port of node 0 (unset: MASTER_PORT, else 29500).", free=True, ge=1, le=65535, roles=Role.NOT_REPLAYED
    )
    needs_gpu: bool = flag(False, "Refuse to start without a GPU, unless --model replaces the recipe's.", free=True)
    fsdp: Literal["full_shard", "shard_grad_op"] | None = flag(
        None, "Shard weights, gradients and optimizer state over the workers.", free=True, switch="full_shard"
    )
    fsdp_transformer_layer_cls_to_wrap: str | None = flag(
        None, "Class to shard by (unset: the repeated block).", free=True
    )
    device_map: Literal["auto"] | None = flag(
        None, "auto: one worker, with the layers spread over the GPUs.", free=True
    )
    flush_allocator: bool = flag(False, "Release cached memory after each step.", free=True)

    @field_validator("fsdp", mode="before")
    @classmethod
    def _without_auto_wrap(cls, value: object) -> object:
        """TrainingArguments takes "full_shard auto_wrap". Here wrapping is always automatic."""
        if not isinstance(value, str):
            return value
        return " ".join(word for word in value.split() if word != "auto_wrap") or "full_shard"

    def counted_ranks(self, ranks: int) -> int:
        """The ranks that the batch and the plan are made for."""
        return 1 if self.elastic else ranks

    @property
    def sharded_classes(self) -> list[str]:
        return [name for name in (self.fsdp_transformer_layer_cls_to_wrap or "").split(",") if name]
