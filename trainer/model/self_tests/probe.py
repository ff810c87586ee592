"""Choose how to run a model by testing it: a fast path is used only if it matches the model's own outputs."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.data.store.examples import Tokens
from trainer.errors import TrainingError, UsageError, first_line
from trainer.model import structure
from trainer.model.head import LogitRule
from trainer.model.layers import attention, delta_rule, flash, recurrent
from trainer.model.layers.packed_layout import AttentionCall
from trainer.model.runner import PADDED, CollatedBatch, ForwardPath, ModelRunner
from trainer.model.self_tests.kernel_tests import KernelTester, fully_trained
from trainer.runtime import console
from trainer.settings.groups.model import ComputeSettings

# The values of a config's `layer_types` that can run on a packed sequence.
ATTENTION_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
FEED_FORWARD_TYPES = {"mlp", "moe"}
RECURRENT_TYPES = {"linear_attention", "conv", "mamba", "hybrid"}


def choose_forward_path(
    model: PreTrainedModel,
    settings: ComputeSettings,
    device: torch.device,
    dtype: torch.dtype,
    strict: bool,
    cpu_dtype: torch.dtype | None = None,
    legacy: bool = False,
) -> ForwardPath:
    """Choose a forward path and set the model up for it. With `strict`, raise if the requested back end fails.

    Pass `cpu_dtype` if the model is still on the CPU, in that dtype, and not yet on `device`. Pass `legacy` for a run
    that keeps `Legacy.FIRST_ATTENTION`.
    """
    model.eval()
    delta_rule.disable_autotuning()
    padded = ForwardPath(PADDED, attention.selected(model), rule=None)
    reference = ModelRunner(model, padded, torch.device("cpu") if cpu_dtype else device, cpu_dtype or dtype)
    padded = replace(padded, rule=_logit_rule(reference))
    requested = settings.attn_implementation
    if requested == PADDED:
        return padded

    problem = padding_reason(model) if padded.rule else "it has custom logit code, so full logits are computed"
    if not problem:
        is_quantized = bool(settings.quantize) or hasattr(model, "is_quantized")
        test = _PackingTest(reference, KernelTester(device, dtype), is_quantized, is_on_cpu=bool(cpu_dtype))
        recurrent.prepare_for_packing(model, fused=True)
        shares_states = all(isinstance(layer, recurrent.FusedGatedDeltaNet) for layer in recurrent.layers_of(model))
        packed = replace(padded, share=settings.share_prefixes, rereads_prefixes=not shares_states)
        for backend in _backends_to_try(requested, strict, device, dtype):
            attention.select(model, attention.NAME)
            path = replace(packed, backend=backend, legacy_attention=legacy)
            problem = test.run(path)
            if not problem:
                return replace(path, attention_calls=tuple(test.calls))
            attention.select(model, padded.reference_attention)
            if backend != "sdpa" and not strict:
                console.notice(f"{backend} attention is not used: {problem}.")
    if requested and strict:
        raise UsageError(f"--attn_implementation {requested} can't take effect: {problem}. Leave it out.")
    console.notice(f"This model takes the padded path, without shared prefixes: {problem}.")
    return padded


def _backends_to_try(requested: str | None, strict: bool, device: torch.device, dtype: torch.dtype) -> list[str]:
    available = attention.candidates(device, dtype)
    if not requested:
        return available
    if strict:
        return [requested]
    return [requested, *(backend for backend in available if backend != requested)]


def padding_reason(model: PreTrainedModel) -> str | None:
    """Why the model can't run packed sequences, as far as that shows without its weights."""
    supported = ATTENTION_TYPES | FEED_FORWARD_TYPES
    if recurrent.layers_of(model):
        supported |= RECURRENT_TYPES
    if unsupported := set(_layer_types(model)) - supported:
        return f"it has {min(unsupported)} layers"
    if not model._can_set_attn_implementation():
        return "its attention can't be replaced"
    return None


def _layer_types(model: PreTrainedModel) -> list[str]:
    return list(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _examples(model: PreTrainedModel) -> list[Tokens]:
    """One unrelated example, then two that share a prefix."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = np.random.RandomState(0).randint(vocabulary // 8, vocabulary // 2, 24)
    return [fully_trained(ids[:7]), fully_trained(ids[7:18]), fully_trained(np.concatenate([ids[7:13], ids[18:]]))]


@torch.no_grad()
def _logit_rule(runner: ModelRunner) -> LogitRule | None:
    """The rule that turns the head's output into the model's logits, or None if no known rule does."""
    head = runner.model.get_output_embeddings()
    if head is None:
        return None
    head_outputs = []

    def amplify(_module: nn.Module, _arguments: object, output: Tensor) -> Tensor:
        # Scale the logits up: a soft cap barely changes small ones, and would go unnoticed.
        gain = 20 / output.float().abs().max().clamp(min=1e-9)
        head_outputs.append((output.float() * gain).to(output.dtype))
        return head_outputs[-1].clone()

    batch = runner.collate(_examples(runner.model)[:1])
    with head.register_forward_hook(amplify), runner.autocast():
        logits = runner.model(**batch.inputs).logits.float()
    if logits.isnan().any():
        fix = "Check its weights, and run `tunecrate doctor`"
        if runner.dtype == torch.float16:
            fix = "It overflows in fp16: use --bf16, or --fp16 false for fp32"
        raise TrainingError(f"The model's output is NaN on a test input. {fix}.")
    if len(head_outputs) != 1 or head_outputs[0].shape != logits.shape:
        return None

    head_output = head_outputs[0].to(logits.device)  # A model that spans several GPUs returns its logits on the first.
    tolerance = 1e-4 if head_output.dtype == torch.float32 else 2e-2
    for rule in LogitRule.candidates(runner.model.config):
        if torch.allclose(rule(head_output), logits, tolerance, tolerance):
            return rule
    return None


class _PackingTest:
    """Compares a packed sequence with the same examples run one by one, through the model's own attention."""

    def __init__(self, reference: ModelRunner, kernel_tests: KernelTester, is_quantized: bool, is_on_cpu: bool) -> None:
        self.reference = reference
        self.model = reference.model
        self.kernel_tests = kernel_tests
        self.is_quantized = is_quantized
        self.is_on_cpu = is_on_cpu  # Until it is sharded.
        self.examples = _examples(self.model)
        self.calls: dict[AttentionCall, list[int]] = {}  # Of the latest run.
        alone = [reference.collate([example]) for example in self.examples]
        with torch.no_grad(), reference.autocast():
            self.expected = torch.cat([reference.head_inputs(batch.inputs, batch.sources) for batch in alone])

    def run(self, path: ForwardPath) -> str | None:
        """Return why `path` is wrong for this model, or None."""
        model_path = replace(path, backend="sdpa") if self.is_on_cpu else path
        runner = ModelRunner(self.model, model_path, self.reference.device, self.reference.dtype)
        batch = runner.collate(self.examples)
        if problem := self._test_model(runner, batch):
            return problem
        calls = self.calls = batch.inputs["packed_layout"].distinct_calls
        if problem := _flash_problem(path, calls):
            return problem
        if self.kernel_tests.device.type == "cuda" or self.is_on_cpu:
            for call in calls:
                if problem := self.kernel_tests.attention(path.backend, call):
                    return problem
        _note_fallbacks(path.backend, calls)
        return None

    def _test_model(self, runner: ModelRunner, batch: CollatedBatch) -> str | None:
        unrelated_tokens = len(self.examples[0].ids) - 1
        try:
            hidden, gradient = _hidden_and_input_gradient(runner, batch, unrelated_tokens)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Whatever goes wrong here, the padded path still works.
            return first_line(error).rstrip(".")
        feed_forward_blocks = sum(layer_type in FEED_FORWARD_TYPES for layer_type in _layer_types(self.model))
        if batch.inputs["packed_layout"].layers_seen < len(structure.blocks(self.model)) - feed_forward_blocks:
            return "not all of its layers use attention"
        if not (hidden.isfinite().all() and gradient.isfinite().all()):
            return "a packed sequence gives values that are not finite"
        if gradient[:unrelated_tokens].any():  # Exactly zero in any precision, if the examples are isolated.
            return "packed examples would influence each other"
        errors = (hidden - self.expected).float().norm(dim=1) / self.expected.float().norm(dim=1)
        if not errors.mean() <= self._tolerance():
            return "a packed sequence doesn't give the model's own results"
        return None

    def _tolerance(self) -> float:
        if self.is_quantized:
            return 0.25
        is_exact = self.reference.dtype == torch.float32 and not torch.backends.cuda.matmul.allow_tf32
        return 1e-3 if is_exact else 0.1


def _flash_problem(path: ForwardPath, calls: dict[AttentionCall, list[int]]) -> str | None:
    """A flash back end is the model's if any of its layers takes it."""
    if path.backend == "sdpa":
        return None
    if path.legacy_attention:
        sizes = [call.key_size for call in calls]
        unfit = [size for size in sizes if size > flash.LARGEST_HEAD or size % attention.HEAD_ALIGNMENT]
        return f"it doesn't take the head size {unfit[0]}" if unfit else None
    obstacles = [attention.flash_obstacle(path.backend, call) for call in calls]
    return obstacles[0] if obstacles and all(obstacles) else None


def _note_fallbacks(backend: str, calls: dict[AttentionCall, list[int]]) -> None:
    for call, layers in calls.items():
        if backend != "sdpa" and (obstacle := attention.flash_obstacle(backend, call)):
            noun = "layer" if len(layers) == 1 else "layers"
            console.notice(f"Attention falls back to sdpa in {noun} {', '.join(map(str, layers))}: {obstacle}.")


@torch.enable_grad()
def _hidden_and_input_gradient(runner: ModelRunner, batch: CollatedBatch, start: int) -> tuple[Tensor, Tensor]:
    """The hidden states, and the gradient of those from `start` on at each token's embedding."""
    embeddings = []

    def track(_module: nn.Module, _arguments: object, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with runner.model.get_input_embeddings().register_forward_hook(track):
        with runner.autocast():
            hidden = runner.head_inputs(batch.inputs, batch.sources)
        (gradient,) = torch.autograd.grad(hidden[start:, 0].float().mean(), embeddings[0])
    return hidden.detach(), gradient.flatten(0, -2)
