"""Turn a request into a `RunSpec`: everything that a run decides before it loads a weight. `--dry_run` stops here."""

from dataclasses import replace
from typing import Any

from transformers import PretrainedConfig, PreTrainedModel

from trainer.data.dataset import Dataset
from trainer.data.tokenization.encoder import DEFAULT_BLOCK
from trainer.distributed.machine import Machine, no_gpu
from trainer.distributed.ranks import Ranks
from trainer.errors import UsageError
from trainer.memory import plan as plans
from trainer.methods.base import Method, MethodSetup
from trainer.methods.registry import method_for
from trainer.model import structure
from trainer.model.layers import quantized
from trainer.model.loading import load
from trainer.objectives import registry
from trainer.objectives.base import Objective
from trainer.objectives.context import RunContext
from trainer.respondents.reply_log import ReplyLog
from trainer.run import replay
from trainer.run.folder import RunFolder
from trainer.run.record import Record
from trainer.run.sweep_folder import SweepFolder
from trainer.runtime import console
from trainer.settings import redaction, remarks
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.legacy import Legacy
from trainer.settings.request import Request
from trainer.setup import batch, defaults, device, inherited_classes, inputs, new_tokens, parents, vision
from trainer.setup.other_models import OpenModels
from trainer.storage import run_files
from trainer.training.callbacks import user
from trainer.training.spec import RunSpec

TrainRequest = Request[TrainSettings]
LARGEST_FOR_A_CPU = 3 * 10**9


def resolve(request: TrainRequest, ranks: int, earlier: Record | None = None, group: Ranks | None = None) -> RunSpec:
    """`earlier` is the record of the run to resume. Without the `group` of ranks, the run is only planned."""
    # The machine, the classes and the model.
    request, machine = device.choose(request, bool(request.settings.device_map), bool(request.settings.device_memory))
    if request.settings.offload_activations and not (machine.has_gpu or request.settings.device_memory):
        request = request.without(("offload_activations",), "there is no GPU")
    request, objective_class = _objective(request)
    callbacks = tuple(map(user.load, request.settings.callback))
    request = batch.with_global_size(request, ranks)
    request, source, parent = parents.find(request)
    method = method_for(request.settings)
    config = source.config()
    request, machine = device.for_model(request, machine, config)
    meta_model = load.meta_model(source)
    _refuse_impossible(request.settings, machine, meta_model)
    if not earlier:
        _require_quantizable(request.settings, meta_model)

    # The data, and its steps.
    with inputs.explaining_older_reader(earlier):
        request, dataset, added_rows = inputs.prepare_data(request, source, parent, objective_class.data_kind, earlier)
    request = inputs.check_held_out(request, dataset, earlier)
    _refuse_secrets(request.settings, dataset, earlier)
    context = _context(request.settings, earlier, group)
    dataset = objective_class.with_answers(dataset, request.settings, context)
    sampler = batch.sampler_for(request, dataset, ranks)
    console.say(dataset.summary())

    def objective_with(settings: TrainSettings) -> Objective[Any]:
        objective = objective_class(dataset, sampler, settings)
        objective.context = context
        return objective

    objective = objective_with(request.settings)
    objective.check_setup()
    _check_room_for_completions(objective, config)
    remarks.on_length(request, sampler.steps)
    remarks.on_patience(request, sampler.steps, sampler.steps_per_epoch)

    # What trains.
    request = vision.with_training_choice(request, dataset, source, parent, method)
    if request.settings.train_vision:
        meta_model = load.meta_model(source, kept="vision")
    token_rows = new_tokens.rows_to_train(added_rows, source, meta_model, dataset, request.settings, method, parent)
    load.grow_vocabulary(meta_model, len(dataset.formatter.tokenizer))
    request = new_tokens.with_embeddings(request, dataset, token_rows)
    quantizes_experts = not request.settings.keeps(Legacy.UNQUANTIZED_EXPERTS)
    setup = MethodSetup(
        request.settings,
        machine.dtype,
        token_rows,
        sampler.steps,
        adapter=parent.adapter if parent else None,
        quantizes_experts=quantizes_experts and (parent is None or parent.result.quantizes_experts),
    )
    request = request.changed(**method.choices(meta_model, setup))
    request = _with_load_balancing(request, meta_model, method)

    # The memory plan, and the defaults that depend on it.
    plan = plans.make(method, replace(setup, settings=request.settings), objective, meta_model, source, machine, ranks)
    request = request.changed(**plan.chosen_settings())
    if request.settings.learning_rate is None:
        active_share = plan.active_parameters / plan.trainable_parameters
        learning_rate = defaults.learning_rate(config, request.settings, objective_class, active_share)
        request = request.changed(learning_rate=learning_rate)
    if request.settings.warmup_ratio is None:
        request = request.changed(warmup_ratio=defaults.warmup_ratio(request.settings, sampler.steps))

    settings = request.settings
    parent_answers = parent.result.provenance.get("answers") if parent else None
    return RunSpec(
        command=request.command,
        settings=settings,
        machine=machine,
        source=source,
        config=config,
        parent=parent,
        dataset=dataset,
        answers=inherited_classes.answers_of(dataset, parent_answers, settings.classes),
        sampler=sampler,
        schedule=defaults.schedule(settings, sampler),
        plan=plan,
        objective=objective_with(settings),
        method=method,
        method_setup=replace(setup, settings=settings),
        callbacks=callbacks,
        requires_kernels="kernels" in request.typed,
        requires_attention="attn_implementation" in request.typed,
    )


def _objective(request: TrainRequest) -> tuple[TrainRequest, type[Objective[Any]]]:
    objective = registry.objective_for(request.command, request.settings)
    unread = registry.unread_settings(request.command, objective)
    return request.without(unread, f"{objective.__name__} doesn't read it"), objective


def _context(settings: TrainSettings, earlier: Record | None, group: Ranks | None) -> RunContext:
    """The points of a sweep share an endpoint's replies."""
    folder = RunFolder(str(settings.output_dir))
    replayed = replay.original()
    home = (replayed or folder).path
    if home.name in SweepFolder(home.parent).points():
        home = home.parent
    models = OpenModels(settings, ReplyLog(home / run_files.REPLIES), may_send=bool(group) and not replayed)
    return RunContext(folder, replayed, earlier, group, models)


def _refuse_impossible(settings: TrainSettings, machine: Machine, meta_model: PreTrainedModel) -> None:
    parameters = structure.parameter_count(meta_model)
    if parameters > LARGEST_FOR_A_CPU and not (machine.has_gpu or settings.use_cpu or settings.dry_run):
        raise no_gpu(f"{settings.model} has {parameters / 1e9:.1f} billion parameters")
    layers = len(structure.blocks(meta_model))
    if (settings.recompute_layers or 0) > layers:
        raise UsageError(f"--recompute_layers {settings.recompute_layers} is more than the model's {layers} layers.")


def _require_quantizable(settings: TrainSettings, meta_model: PreTrainedModel) -> None:
    if settings.quantize and not (quantized.linears(meta_model) or structure.expert_stacks(meta_model)):
        raise UsageError(
            f"{settings.model} has linear layers of its own kind, which can't be quantized. "
            "Train it with `lora` or `dyntrain`, and --quantize false."
        )


def _refuse_secrets(settings: TrainSettings, dataset: Dataset, earlier: Record | None) -> None:
    """By now the paths are absolute, a parent's prompt is inherited, and the templates' files are read."""
    redaction.refuse_secrets(dict(settings), earlier)
    if settings.prompt_template:
        redaction.refuse_secrets({"prompt_template": dataset.formatter.prompt_template}, earlier)
    if settings.chat_template and not earlier:
        redaction.refuse_secrets({"chat_template": dataset.formatter.tokenizer.chat_template})


def _check_room_for_completions(objective: Objective[Any], config: PretrainedConfig) -> None:
    """A model with RoPE can run past its limit, if a `--max_length` beyond it says so."""
    rollouts = objective.rollouts
    limit = structure.position_limit(config)
    if not (rollouts and limit) or rollouts.longest_prompt + rollouts.completion_tokens <= limit:
        return
    is_meant = objective.settings.keeps(Legacy.UNCHECKED_LENGTHS) or (objective.settings.max_length or 0) > limit
    if not (structure.is_rotary(config) and is_meant):
        raise UsageError(
            f"A prompt and its answer can have {rollouts.longest_prompt} + {rollouts.completion_tokens} tokens. "
            f"The model was made for {limit}. "
            "Lower --max_completion_length, or --max_length to drop the longest prompts."
        )


def _with_load_balancing(request: TrainRequest, meta_model: PreTrainedModel, method: type[Method]) -> TrainRequest:
    """Choose the weight of the load-balancing loss."""
    settings = request.settings
    if settings.router_aux_loss_coef == 0:
        return request
    routers = structure.routers(meta_model)
    if not (routers and structure.experts(meta_model)):
        return request.without(("router_aux_loss_coef",), "the model has no fused experts with a router")
    if not method.trains_any(meta_model, settings, routers):
        reason = "the router is frozen"
        if method.is_adapter:
            reason += f" (add --lora_modules_to_save {min(routers, key=len).rpartition('.')[2]})"
        return request.without(("router_aux_loss_coef",), reason)
    if settings.router_aux_loss_coef is not None or settings.keeps(Legacy.NO_BALANCING_LOSS):
        return request
    of_the_model = getattr(meta_model.config.get_text_config(), "router_aux_loss_coef", 0)
    return request.changed(router_aux_loss_coef=of_the_model or 0)


def require_room(spec: RunSpec, sets_micro_batch: bool) -> None:
    """Long examples stay whole by default. If they don't fit, only the user can say whether to cut them."""
    settings = spec.settings
    longest = spec.dataset.longest
    plan = spec.plan
    is_long_by_default = not settings.max_length and longest > DEFAULT_BLOCK
    insists = settings.max_length and (sets_micro_batch or not spec.machine.has_gpu)
    is_too_long_for_gpu = spec.machine.has_gpu and plan.length_that_fits
    if plan.fits_device or insists or not (is_long_by_default or is_too_long_for_gpu):
        return
    savings = spec.method.ways_to_save_memory
    if spec.method.is_adapter and settings.quantize == "nf4":
        savings = "a smaller model"
    fix = f"Save memory with {savings}, or lower --micro_batch_tokens and --max_length."
    if plan.length_that_fits:
        fix = (
            f"Give --max_length {plan.length_that_fits} to cut examples to a length that fits, "
            f"or save memory with {savings}."
        )
    anyway = f"--max_length {settings.max_length or longest}"
    if spec.machine.has_gpu:
        anyway += f" --micro_batch_tokens {plan.micro_batch_tokens}"
        if settings.offload_activations is None and not plan.offloaded and plan.tiers[-1].policy.recompute_layers:
            fix += " With more host memory, activations could be offloaded."
    raise UsageError(
        f"The longest example has {longest:,} tokens. With it, the run needs about "
        f"{console.size(plan.device_memory)}, and the device has {console.size(plan.capacity)}. "
        f"{fix} {anyway} tries anyway, and --dry_run shows the plan."
    )


def require_host_memory(spec: RunSpec) -> None:
    """The plan avoids offloading that the host can't hold, so only a flag can ask for it."""
    plan = spec.plan
    if plan.fits_host:
        return
    shorter = f", or give --max_length {plan.length_that_fits}" if plan.length_that_fits else ""
    raise UsageError(
        f"With --offload_activations, each worker needs about {console.size(plan.host_memory)} of host memory, and has "
        f"{console.size(plan.host_capacity or 0)}. Leave the flag out{shorter}. --dry_run shows the plan."
    )
