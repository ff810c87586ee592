"""`train`: choose the settings that the user left out, then run the explicit command."""

import shlex
from pathlib import Path
from typing import Any, cast

from trainer.commands import calling, finetune
from trainer.commands.results import Comparison, Plan, Plans, Run
from trainer.data.readers import sources
from trainer.errors import UsageError
from trainer.run.folder import RunFolder
from trainer.run.record import Record, has_held_out
from trainer.runtime import console, processes
from trainer.runtime.signals import StopRequest
from trainer.settings import arguments, rules
from trainer.settings import request as requests
from trainer.settings.commands import COMMANDS
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.commands.train import CHOICES, AutoSettings
from trainer.settings.request import Request
from trainer.setup import preflight
from trainer.storage import paths

Choices = dict[str, Any]


def execute(request: Request[Any], stop: StopRequest) -> Run | Plan | Comparison | Plans | None:
    processes.die_with_parent()
    return finetune.execute(request if request.settings.sweep else explicit(request), stop)


run = calling.printing(execute, finetune.as_text)


def explicit(request: Request[AutoSettings]) -> Request[TrainSettings]:
    """Print and return the command that this request stands for. A run that has begun keeps its choices."""
    settings = request.settings
    trains_all = bool(settings.method) or ("use_lora" in request.given and not settings.use_lora)
    supervised = "sft" if trains_all else "lora"
    default_name = Path(request.recipe).stem if request.recipe else "train"
    folder = RunFolder(settings.output_dir or paths.outputs() / default_name)
    open_choices = [name for name, others in CHOICES.items() if request.given.isdisjoint({name, *others})]
    with console.muted():
        record = None if settings.overwrite else folder.read(settings.model_dump(mode="json"))
        if record and (record["step"] or record["status"] != "failed"):
            command = record["command"] if record["data"].get("feedback") else supervised
            choices = _recorded(record, open_choices)
        else:
            placed = request.changed(output_dir=str(folder.path), use_lora=not trains_all)
            command, choices = _choose(placed, supervised, open_choices)
        spelled_out = choices.keys() & {"learning_rate", "num_train_epochs"}
        if not settings.output_dir:
            choices["output_dir"] = str(folder.path)
        if not (trains_all or "use_lora" in request.given or COMMANDS[command].settings.default_of("use_lora")):
            choices["use_lora"] = True
        words = [command, *request.argv[1:], *arguments.join(command, choices, spelled_out)[1:]]
        resolved = requests.resolve(command, arguments.split(command, words[1:]), words)
    console.say(f"This stands for:\n  tunecrate {shlex.join(words)}")
    if choices.get("val_set_size") == 0 and not resolved.settings.eval_on_start:
        console.notice("There are too few new prompts to hold any out, so the result is not scored.")
    return resolved


def _recorded(record: Record, names: list[str]) -> Choices:
    choices = {name: record["requested"][name] for name in names if name in record["requested"]}
    if "require_gain" in names and record["settings"]["do_eval"] is not False:
        choices["require_gain"] = has_held_out(record)
    for name in choices.keys() & {"val_set_size", "num_train_epochs"}:
        if choices[name] % 1 == 0:
            choices[name] = int(choices[name])
    return choices


def _choose(request: Request[Any], supervised: str, names: list[str]) -> tuple[str, Choices]:
    """Return the command for this data, which is `supervised` for plain examples, and values for `names`."""
    request = rules.with_slurm_placement(rules.check_inputs(request))
    settings = cast(AutoSettings, request.settings)
    if not settings.needs_gpu:
        sources.require_present(settings.data + settings.eval_data)
    workers = preflight.workers(settings) * settings.nnodes

    from trainer.commands import dry_run
    from trainer.data import answer_format
    from trainer.distributed import machine
    from trainer.memory import strategy
    from trainer.objectives import registry
    from trainer.setup import batch, defaults, inputs, parents

    choices: Choices = {}

    def choose(**values: object) -> None:
        choices.update({name: value for name, value in values.items() if name in names})

    of_prompts = settings.command_for_prompts
    located, source, parent = parents.find(request)
    located, dataset, _ = inputs.prepare_data(located, source, parent, "prompts" if of_prompts else None)
    if dataset.spellings and not settings.similar_labels:
        raise UsageError(answer_format.describe_spellings(dataset.spellings))
    command = supervised if dataset.kind == "supervised" else of_prompts or registry.command_for(dataset.kind)
    located = located.for_command(command)
    objective = registry.objective_for(command, located.settings)
    evaluates = settings.do_eval is not False

    if "val_set_size" in names and evaluates and not len(dataset.held_out):
        if count := defaults.held_out(len(dataset.train), dataset.classes):
            dataset.hold_out(count, settings.seed)
        choose(val_set_size=count if len(dataset.held_out) else 0)
    choose(global_batch_size=max(defaults.batch(len(dataset.train)), workers))
    choose(learning_rate=defaults.learning_rate(source.config(), located.settings, objective))
    sampler = batch.sampler_for(located.changed(**choices), dataset, workers)
    choose(num_train_epochs=defaults.epochs(len(dataset.train), sampler.steps_per_epoch))
    steps = batch.sampler_for(located.changed(**choices), dataset, workers).steps
    choose(warmup_ratio=defaults.warmup_ratio(settings, steps))
    if len(dataset.held_out) and evaluates:
        choose(require_gain=True)
        choose(eval_steps=defaults.steps_between_evaluations(steps), eval_on_start=True, load_best_model_at_end=True)
        choose(eval_samples=0 if dataset.is_plain_text else defaults.SAMPLES)
    if settings.use_lora:
        # Several workers need a few micro-batches each, and a batch that isn't counted by the worker.
        device = "cuda" if machine.visible_gpus(settings) else "cpu"
        micro_batch_tokens = settings.micro_batch_tokens or strategy.MICRO_BATCH_TOKENS[device].usual
        step_tokens = dataset.train.lengths.mean() * sampler.batch_size
        keeps_busy = step_tokens >= defaults.ELASTIC_ROUNDS * workers * micro_batch_tokens and not of_prompts
        has_global_batch = "global_batch_size" in choices or settings.global_batch_size
        choose(elastic=workers == 1 or bool(keeps_busy and has_global_batch))
    if "quantize" in names and settings.use_lora and not located.settings.quantize:
        planned = dry_run.plan_of(rules.check_training(request.for_command(command).changed(**choices)), workers)
        if planned.device_memory > strategy.USABLE_SHARE * planned.capacity:
            choose(quantize="nf4")
    return command, choices
