"""Choose a run's fused kernels, by testing each one on the run's GPUs at the model's sizes."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
from transformers import PreTrainedModel

from trainer.distributed.machine import Machine
from trainer.errors import UsageError
from trainer.model import head, structure
from trainer.model.layers import experts, fused, grouped_matmul
from trainer.model.layers.fused import FusedAttention, FusedLayer, FusedMLP, FusedRMSNorm
from trainer.model.layers.grouped_matmul import Backend
from trainer.model.layers.recurrent import FusedGatedDeltaNet
from trainer.model.runner import ForwardPath
from trainer.model.self_tests.kernel_tests import KernelTester
from trainer.runtime import console
from trainer.settings.groups.machine import Kernel

KERNELS: tuple[str, ...] = get_args(Kernel)
KernelCall = tuple[str, tuple[Any, ...]]  # A kernel, and the arguments of its method in `KernelTester`.
Gather = Callable[[Any], list[Any]]  # From this rank's value to every rank's.


def choose(
    model: PreTrainedModel,
    requested: Sequence[str] | None,
    devices: Sequence[torch.device],
    dtype: torch.dtype,
    strict: bool,
    gather: Gather,
) -> tuple[str, ...]:
    """Enable and return the kernels that pass on every rank. With `strict`, all that are `requested` must pass."""
    return _enable(model, _kernel_calls(model, dtype), requested, devices, dtype, strict, gather)


def choose_for_inference(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda":
        calls = [call for call in _kernel_calls(model, dtype) if call[0] != "loss"]
        _enable(model, calls, None, [device], dtype, strict=False, gather=on_one_rank)


def choose_decoding(
    path: ForwardPath, requested: Sequence[str] | None, machine: Machine, strict: bool, gather: Gather
) -> tuple[str, ...]:
    """The kernel of generation, if it passes for each kind of attention that the forward path has seen."""
    if not machine.has_gpu or (requested is not None and "decode" not in requested):
        return ()
    calls = [("decode", (call,)) for call in path.attention_calls]
    return _passing(calls, {"decode"} if calls else set(), ["decode"], machine.devices, machine.dtype, strict, gather)


def on_one_rank(value: Any) -> list[Any]:
    return [value]


def _enable(
    model: PreTrainedModel,
    calls: Sequence[KernelCall],
    requested: Sequence[str] | None,
    devices: Sequence[torch.device],
    dtype: torch.dtype,
    strict: bool,
    gather: Gather,
) -> tuple[str, ...]:
    used = {kernel for kernel, _ in calls}
    if "experts" in used and (requested is None or "experts" not in requested):
        is_enough = _prepare_torch_experts(model, calls, devices, dtype, gather)
        if is_enough:
            used.remove("experts")
    chosen = _passing(calls, used, requested, devices, dtype, strict, gather)
    for layer in fused.layers(model):
        layer.uses_kernel = layer.kernel in chosen
    if "experts" in chosen:
        experts.set_backend(model, Backend.TRITON)
    return chosen


def _passing(
    calls: Sequence[KernelCall],
    used: set[str],
    requested: Sequence[str] | None,
    devices: Sequence[torch.device],
    dtype: torch.dtype,
    strict: bool,
    gather: Gather,
) -> tuple[str, ...]:
    chosen = []
    for kernel in KERNELS:
        if requested is not None and kernel not in requested:
            continue
        if kernel not in used:
            if strict:
                raise UsageError(f"--kernels {kernel} can't take effect: no layer of this run uses it. Leave it out.")
            continue
        by_rank = gather(first_mismatch(kernel, calls, devices, dtype))
        problem = next(filter(None, by_rank), None)
        if not problem:
            chosen.append(kernel)
        elif strict:
            raise UsageError(
                f"--kernels {kernel} can't take effect: it failed its self-test ({problem}). Leave it out."
            )
        else:
            console.notice(f"The fused {kernel} kernel failed its self-test ({problem}), so eager code is used.")
    return tuple(chosen)


def _prepare_torch_experts(
    model: PreTrainedModel,
    calls: Sequence[KernelCall],
    devices: Sequence[torch.device],
    dtype: torch.dtype,
    gather: Gather,
) -> bool:
    """Test torch's grouped matmul where it is one kernel. Return whether torch is the better choice on every rank."""
    shapes = [arguments for kernel, arguments in calls if kernel == "experts"]
    is_aligned = all(grouped_matmul.is_aligned(shape[:2]) for shape in shapes)
    is_one_kernel = is_aligned and all(grouped_matmul.torch_has_kernel(device, dtype) for device in devices)
    problem = None
    if is_one_kernel:
        torch_calls = [("experts", (*shape, Backend.TORCH)) for shape in shapes]
        problem = first_mismatch("experts", torch_calls, devices, dtype)
    if problem := next(filter(None, gather(problem)), None):
        console.notice(f"torch's grouped matmul failed its self-test ({problem}), so it is not used.")
        experts.set_backend(model, Backend.LOOP)
        return False
    # A loop on tensor cores outruns one kernel without them.
    is_faster = is_one_kernel or any(grouped_matmul.triton_lacks_tensor_cores(device, dtype) for device in devices)
    return all(gather(is_faster))


def first_mismatch(
    kernel: str, calls: Sequence[KernelCall], devices: Sequence[torch.device], dtype: torch.dtype
) -> str | None:
    """Test each call of `kernel` on each device. Return what went wrong first, or None."""
    for device in devices:
        test = getattr(KernelTester(device, dtype), kernel)
        for name, arguments in calls:
            if name == kernel and (problem := test(*arguments)):
                return problem
    return None


def _kernel_calls(model: PreTrainedModel, dtype: torch.dtype) -> list[KernelCall]:
    """The distinct ways in which the model would call the kernels."""
    residual_dtypes = [dtype]
    if _has_fp32_residual(model):
        residual_dtypes.append(torch.float32)
    calls = []
    for layer in fused.layers(model):
        for residual_dtype in residual_dtypes:
            calls += _layer_calls(layer, residual_dtype, dtype)
    if linear := head.bare_linear(model.get_output_embeddings()):
        rule = head.LogitRule.candidates(model.config)[0]
        calls.append(("loss", (len(linear.weight), rule, linear.weight.requires_grad)))
    calls += [("experts", shape) for shape in experts.matmul_shapes(model)]
    return list(dict.fromkeys(calls))


def _has_fp32_residual(model: PreTrainedModel) -> bool:
    """Embeddings or norms that train are in fp32, and make the residual stream fp32 from there on."""
    norms = [layer for layer in fused.layers(model) if isinstance(layer, FusedRMSNorm)]
    return any(
        parameter.requires_grad and "lora_" not in name
        for module in (model.get_input_embeddings(), *norms)
        for name, parameter in module.named_parameters()
    )


def _layer_calls(layer: FusedLayer, residual_dtype: torch.dtype, dtype: torch.dtype) -> list[KernelCall]:
    if isinstance(layer, FusedRMSNorm):
        trains = layer.weight.requires_grad
        weight_dtype = torch.float32 if trains else dtype
        return [("norm", (len(layer.weight), layer.zero_centered, residual_dtype, weight_dtype, trains))]
    if isinstance(layer, FusedMLP):
        width, _ = structure.features(layer.down_proj)
        return [("gate", (width, layer.activation))]
    if isinstance(layer, FusedGatedDeltaNet):
        return [("delta", (layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim))]
    assert isinstance(layer, FusedAttention)
    config = layer.config
    rotated_size = int(layer.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    head_counts = (config.num_attention_heads, config.num_key_value_heads)
    return [("rope", (heads, layer.head_dim, rotated_size, residual_dtype)) for heads in head_counts]
