"""What a request must satisfy before any work starts. A flag takes effect or is refused."""

from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from trainer.errors import UsageError
from trainer.runtime import console
from trainer.settings import slurm
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.fields import Role, SettingsGroup
from trainer.settings.groups.adapter import AdapterSettings
from trainer.settings.groups.agents import AgentSettings
from trainer.settings.groups.data import DataSettings, PromptSettings
from trainer.settings.groups.endpoints import JUDGE_PREFIX, OPENAI_KEY, AccessSettings, JudgeSettings, is_openai
from trainer.settings.groups.model import ModelSettings
from trainer.settings.groups.output import HubSettings
from trainer.settings.request import Request
from trainer.storage import paths

D = TypeVar("D", bound=DataSettings)
H = TypeVar("H", bound=HubSettings)
S = TypeVar("S", bound=SettingsGroup)
T = TypeVar("T", bound=TrainSettings)

ADAPTER_ONLY = tuple(name for name in AdapterSettings.model_fields if name not in ("use_lora", "adapter_base"))
NEEDS_HELD_OUT = TrainSettings.having(Role.NEEDS_HELD_OUT)
ONLY_FOR_A_LOCAL_MODEL = (
    *("revision", "tokenizer", "tokenizer_revision", "base_model", "chat_template", "prompt_template", "template_date"),
    *("noresize", "max_length", "source_max_len", "target_max_len", "train_on_inputs", "classes", "similar_labels"),
    *("quantize", "attn_implementation", "share_prefixes", "micro_batch_tokens", "per_device_eval_batch_size"),
    *("nproc", "compare", "forgetting", "tasks", "tools", "environment"),
)
FOR_ANY_LOCAL_MODEL = ("bf16", "fp16", "tf32", "use_cpu", "deterministic", "trust_remote_code")
EXCLUSIVE = (
    ("bf16", "fp16"),
    ("warmup_steps", "warmup_ratio"),
    ("eval_data", "val_set_size"),
    ("chat_template", "prompt_template"),
    ("fsdp", "device_map"),
    ("fsdp", "quantize"),
)


def check_lengths(request: Request[D]) -> Request[D]:
    """`source_max_len` and `target_max_len` are for prompt-completion pairs."""
    settings = request.settings
    if settings.dataset_type == "s2s":
        return request
    request = request.without(("target_max_len",), "it applies with --dataset_type s2s")
    if settings.source_max_len is None:
        return request
    if settings.max_length not in (None, settings.source_max_len):
        raise UsageError("Without --dataset_type s2s, --source_max_len is --max_length. Give one of them.")
    return request.changed(max_length=settings.source_max_len, source_max_len=None)


def check_inputs(request: Request[T]) -> Request[T]:
    settings = request.settings
    if settings.dataset_config and not settings.data:
        raise UsageError("--data is missing. It names the data set; --dataset_name only picks one of its configs.")
    for name in ("model", "data"):
        if not getattr(settings, name):
            raise UsageError(f"--{name} is missing. Give --model and --data, or a --recipe (see `tunecrate recipes`).")
    for first, second in EXCLUSIVE:
        if getattr(settings, first) and getattr(settings, second):
            raise UsageError(f"--{first} and --{second} exclude each other. Give one of them.")
    if settings.val_set_size > 1 and settings.val_set_size % 1:
        raise UsageError(f"--val_set_size {settings.val_set_size} is neither a whole count nor a share below 1.")
    if (settings.prompt_columns or settings.completion_columns) and settings.dataset_type not in (None, "s2s"):
        raise UsageError(f"--prompt_columns and --completion_columns make pairs, not {settings.dataset_type}.")
    if not settings.eval_data:
        request = request.without(("eval_split",), "there is no --eval_data")
    return check_lengths(request)


def check_training(request: Request[TrainSettings]) -> Request[TrainSettings]:
    request = check_inputs(request)
    request = _check_command(request)
    request = _check_int8(request)
    request = _check_method(request)
    request = _check_optimizer(request)
    request = _check_validation(request)
    request = with_slurm_placement(request)
    request = _check_machine(request)
    request = _check_trackers(request)
    request = check_hub(request)
    request = check_endpoints(request)
    request = check_tools(request)
    name = Path(request.recipe).stem if request.recipe else request.command
    return request.changed(output_dir=str(Path(request.settings.output_dir or paths.outputs() / name)))


def _check_command(request: Request[TrainSettings]) -> Request[TrainSettings]:
    """The rules that the command's settings class states itself."""
    request.settings.check()
    for name, reason in request.settings.refused().items():
        request = request.refusing((name,), reason)
    for name, reason in request.settings.ineffective().items():
        request = request.without((name,), reason)
    return request.with_defaults(**request.settings.implied_defaults())


def _check_int8(request: Request[TrainSettings]) -> Request[TrainSettings]:
    """A flag can turn the quantization of `int8` off. A recipe can't."""
    if request.command != "int8" or request.settings.quantize:
        return request
    if "quantize" not in request.typed:
        return request.changed(quantize="int8")
    console.notice("The base is not quantized, as asked: this is a plain LoRA run.")
    return request.for_command("lora")


def _check_method(request: Request[TrainSettings]) -> Request[TrainSettings]:
    settings = request.settings
    if isinstance(settings, AdapterSettings) and not settings.use_lora:
        if settings.quantize:
            raise UsageError(
                "Quantized weights can't be trained directly. Add --use_lora, or use `dyntrain --quantize`."
            )
        return request.refusing(ADAPTER_ONLY, "this run trains no adapter (use `lora`, or --use_lora)")
    request = request.refusing(("method",), "it chooses the weights that `sft` trains without an adapter")
    if settings.adapter.use_lora and not settings.adapter.save_merged_model:
        return request.without(("save_dtype",), "an adapter is saved in float32 (add --save_merged_model)")
    return request


def _check_optimizer(request: Request[TrainSettings]) -> Request[TrainSettings]:
    settings = request.settings
    if settings.max_steps and "num_train_epochs" in request.given:
        console.notice("max_steps sets the length of the run, so num_train_epochs doesn't.")
    if settings.optim == "sgd":
        request = request.without(("adam_beta1", "adam_beta2", "adam_epsilon"), "the optimizer is sgd")
    if settings.lr_scheduler_type == "constant" and (settings.warmup_steps or settings.warmup_ratio):
        request = request.changed(lr_scheduler_type="constant_with_warmup")
    if settings.fsdp and "8bit" in settings.optim:
        raise UsageError("8-bit AdamW can't be sharded. With --fsdp, use --optim adamw_torch_fused.")
    return request


def _check_validation(request: Request[TrainSettings]) -> Request[TrainSettings]:
    settings = request.settings
    if settings.do_eval is False:
        return request.without((*NEEDS_HELD_OUT, "eval_prompt"), "do_eval is false")
    if settings.eval_steps == 0:
        return request.without(("early_stopping_patience",), "with eval_steps 0, only the last step is evaluated")
    return request


def with_slurm_placement(request: Request[TrainSettings]) -> Request[TrainSettings]:
    """With the nodes that Slurm has given the run."""
    return request.changed(**slurm.placement(request.settings, "nnodes" in request.given))


def _check_machine(request: Request[TrainSettings]) -> Request[TrainSettings]:
    settings = request.settings
    if settings.fsdp and settings.elastic:
        raise UsageError("--elastic can't take effect with --fsdp, which adds gradients in the order of the ranks.")
    if settings.fsdp and settings.quantize:  # The `int8` command may have set it after `check_inputs`.
        raise UsageError("A quantized base can't be sharded. Drop --fsdp, or train over a 16-bit base with `lora`.")
    if settings.recompute_layers is not None and settings.gradient_checkpointing is not None:
        raise UsageError("--recompute_layers and --gradient_checkpointing exclude each other. Give one of them.")
    if settings.offload_activations and (settings.recompute_layers == 0 or settings.gradient_checkpointing is False):
        request = request.without(("offload_activations",), "it moves the inputs of recomputed layers, and none are")
    if settings.fsdp:
        request = request.without(("eval_samples", "eval_prompt"), "a sharded model doesn't generate (use `eval`)")
    else:
        request = request.without(("fsdp_transformer_layer_cls_to_wrap",), "it needs --fsdp")
    if not settings.fused_layers and any(kernel not in ("loss", "experts") for kernel in settings.kernels or ()):
        request = request.without(("kernels",), "only the loss and experts kernels work without --fused_layers")
    if settings.nnodes == 1:
        request = request.without(("master_addr",), "there is one node (give --nnodes)")
    if (settings.node_rank or 0) >= settings.nnodes:
        raise UsageError(f"--node_rank {settings.node_rank} needs --nnodes above it: nodes count from 0.")
    if not settings.dry_run:
        request = request.without(("device_memory",), "it needs --dry_run")
    return request


def _check_trackers(request: Request[TrainSettings]) -> Request[TrainSettings]:
    trackers = request.settings.report_to
    if "wandb" not in trackers:
        names = ("wandb_project", "wandb_watch", "wandb_log_model")
        request = request.without(names, "W&B is off (add --report_to wandb)")
    if "tensorboard" not in trackers:
        request = request.without(("logging_dir",), "TensorBoard is off (add --report_to tensorboard)")
    return request


def check_model_flags(settings: ModelSettings) -> None:
    if not settings.model:
        raise UsageError("--model is missing. Give a hub id, a model folder, an adapter or a run folder.")
    if isinstance(settings, PromptSettings) and settings.chat_template and settings.prompt_template:
        raise UsageError("--chat_template and --prompt_template exclude each other. Give one of them.")


def check_hub(request: Request[H]) -> Request[H]:
    if request.settings.push_to_hub:
        return request
    return request.without(("hub_model_id", "hub_private_repo"), "nothing is uploaded (add --push_to_hub)")


def check_endpoints(request: Request[S]) -> Request[S]:
    """A key goes to one host only."""
    request = _check_judge(request)
    settings = request.settings
    if not isinstance(settings, AccessSettings):
        return request
    if not settings.endpoints:
        return request.without(tuple(AccessSettings.model_fields), "there is no endpoint")
    hosts = sorted({urlsplit(url).netloc for url in settings.endpoints if not is_openai(url)})
    if hosts and settings.api_key_env == OPENAI_KEY:
        raise UsageError(
            f"{OPENAI_KEY} goes only to OpenAI, and not to {hosts[0]}. Put that server's key in another variable, "
            "and name it with --api_key_env."
        )
    if len(hosts) > 1 and settings.api_key_env:
        raise UsageError(f"--api_key_env would send one key to both {' and '.join(hosts)}. Use one such server.")
    return request


def check_remote_model(request: Request[S]) -> None:
    settings = dict(request.settings)
    if settings["endpoint"]:
        has_local_judge = settings.get("judge") and not settings["judge_endpoint"]
        names = ONLY_FOR_A_LOCAL_MODEL + (() if has_local_judge else FOR_ANY_LOCAL_MODEL)
        request.without([name for name in names if name in settings], "the model is behind an endpoint")


def _check_judge(request: Request[S]) -> Request[S]:
    settings = request.settings
    if not isinstance(settings, JudgeSettings):
        return request
    scores = (*getattr(settings, "reward", ()), *getattr(settings, "metric", ()))
    if not any(entry.startswith(JUDGE_PREFIX) for entry in scores):
        return request.without(("judge", "judge_endpoint"), "no metric or reward is judge:RUBRIC.md")
    if not settings.judge:
        raise UsageError("judge:RUBRIC.md needs --judge: a hub id, a folder, or a model's name at --judge_endpoint.")
    return request


def check_tools(request: Request[S]) -> Request[S]:
    if isinstance(request.settings, AgentSettings) and not request.settings.has_tools:
        return request.without(("max_turns", "tool_timeout"), "there are no --tools")
    return request
