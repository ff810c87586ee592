"""The summaries printed before a run's first step and after its last."""

from trainer.model.activations.policy import ActivationPolicy
from trainer.reporting import report
from trainer.run import metrics
from trainer.run.scores import HeldOutScores
from trainer.runtime import console
from trainer.training.logger import RunLogger
from trainer.training.spec import RunSpec

SHOWN_CHARACTERS = 160


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def batch_noun(spec: RunSpec) -> str:
    """What `global_batch_size` counts."""
    if spec.objective.rollouts:
        return "prompt"
    return "packed row" if spec.settings.packing else "example"


def savings(policy: ActivationPolicy) -> str:
    """What a micro-batch does to save memory."""
    text = f"{_counted(policy.recompute_layers, 'layer')} recomputed"
    if policy.offload:
        text += " and offloaded"
    if policy.tile_tokens:
        text += f", MLPs in tiles of {policy.tile_tokens:,}"
    return text


def overview(spec: RunSpec, ranks: int) -> str:
    plan = spec.plan
    machine = spec.machine
    ordinary = plan.policy_for(min(plan.micro_batch_tokens, plan.largest_micro_batch))
    longest = plan.policy_for(plan.largest_micro_batch)
    text = (
        f"Training {plan.trainable_parameters:,} parameters of a {plan.parameters:,}-parameter model, for "
        f"{_counted(spec.sampler.steps, 'step')} of {_counted(spec.sampler.batch_size, batch_noun(spec))}, "
        f"on {ranks * len(machine.devices)} x {machine.device.type} in {str(machine.dtype).removeprefix('torch.')}: "
        f"{plan.micro_batch_tokens:,} tokens at a time, "
        f"{savings(ordinary)}, about {console.size(plan.device_memory)} of memory."
    )
    if longest != ordinary:
        text += f" Longer rows go alone; the longest has {plan.largest_micro_batch:,} tokens, {savings(longest)}."
    if plan.offloaded:
        text += f" Offloading takes {console.size(plan.offloaded)} of host memory."
    if not plan.fits_device:
        text += f"\nnote: The device has {console.size(plan.capacity)}, so this may not fit. --dry_run shows the plan."
    return text


def show(spec: RunSpec, logger: RunLogger) -> None:
    for sample in logger.record.get("samples", []):
        _show_sample(sample)
    peak = spec.machine.peak_memory()
    device = "GPU" if spec.machine.has_gpu else "host"
    rows = [
        ("Run time", report.run_time(logger.record)),
        ("Peak memory", f"{console.size(peak)} ({peak / spec.machine.memory():.0%} of the {device})"),
    ]
    if logger.tokens and not spec.objective.rollouts:
        speed = logger.tokens / logger.step_seconds
        saved = max(0.0, 1 - logger.computed_tokens / logger.tokens)
        rows.append(
            ("Speed", f"{speed:,.0f} tokens/s; {saved:.0%} were skipped, as shared prefixes or after the last label")
        )
    scores = HeldOutScores(logger.record, metrics.read(logger.folder.metrics))
    if values := scores.values():
        rows.append((f"Held-out {scores.metric.title}", _as_change(values)))
    if chosen := logger.record.get("class_scores"):
        rows.append(("Held-out accuracy", f"{chosen['accuracy']:.1%}, and a macro-F1 of {chosen['macro_f1']:.3f}"))
    for name in spec.objective.shown_shares:
        if (share := scores.result.get(f"eval_{name}")) is not None:
            rows.append((name.replace("_", " ").capitalize(), f"{share:.0%} of the held-out examples"))
    for name, whole in spec.objective.compared_shares.items():
        if shares := [end[f"eval_{name}"] for end in (scores.start, scores.result) if f"eval_{name}" in end]:
            change = " -> ".join(f"{share:.0%}" for share in shares)
            rows.append((name.replace("_", " ").capitalize(), f"{change} of {whole}"))
    rows += [("Endpoint", line) for line in spec.objective.context.models.usage()]
    rows += [(f"  {source}", _as_change(values)) for source, values in scores.values_by_source().items()]
    console.say("\n" + console.table(rows))
    if not (scores.has_gained() or spec.settings.require_gain):
        console.notice(
            "On the held-out rows, the result is no better than the model that it started from. "
            "Try another --learning_rate, or more data."
        )


def _as_change(values: list[float]) -> str:
    return " -> ".join(f"{value:.4f}" for value in values)


def _show_sample(sample: dict[str, str]) -> None:
    prompt = " ".join(sample["prompt"].split())
    if len(prompt) > SHOWN_CHARACTERS:
        prompt = "…" + prompt[1 - SHOWN_CHARACTERS :]
    rows = [("  prompt", prompt)]
    for key in ("reference", "before", "after"):
        if key in sample:
            rows.append((f"  {key}", console.excerpt(sample[key], SHOWN_CHARACTERS)))
    console.say("\n" + console.table(rows))
