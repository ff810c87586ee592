"""`--dry_run`: what a run would do and need."""

from dataclasses import asdict

from trainer.commands.results import Plan
from trainer.memory import strategy
from trainer.memory.strategy import Tier
from trainer.model.activations.policy import ActivationPolicy
from trainer.run.record import dump_settings
from trainer.runtime import console
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.request import Request
from trainer.setup import inputs, resolve
from trainer.training import summary


def plan_of(request: Request[TrainSettings], ranks: int) -> Plan:
    spec = resolve.resolve(inputs.with_absolute_paths(request), ranks)
    dataset = spec.dataset
    plan = Plan(
        settings=dump_settings(spec.settings),
        steps=spec.sampler.steps,
        tokens=int(spec.sampler.uses() @ dataset.train.lengths),
        **asdict(spec.plan),
    )
    if dataset.shares:
        plan["mix"] = {name: counts["drawn"] for name, counts in dataset.counts["train"]["sources"].items()}
    plan["device_memory"] = spec.plan.device_memory
    plan["fits"] = spec.plan.fits
    plan["data"] = dataset.counts
    return plan


def as_text(plan: Plan) -> str:
    settings = plan.settings
    if prompts := plan["sampling_batch_size"]:
        unit = "prompts"
        work = ("Sampling", f"{prompts} prompts at once, {settings.get('num_generations', 1)} answer(s) each")
    else:
        unit = "packed rows" if settings["packing"] else "examples"
        skipped = f"about {plan.tokens_saved:.0%} are skipped, as shared prefixes or after the last label"
        work = ("Tokens", f"{plan.tokens:,}; {skipped}")
    host = f"{console.size(plan.host_memory)} per worker"
    if plan["offloaded"]:
        host += f", with {console.size(plan['offloaded'])} of offloaded activations"
        if plan["host_capacity"]:
            host += f": {_verdict(plan.host_memory, plan['host_capacity'])}"
    verdict = _verdict(plan.device_memory, plan.capacity)
    return console.table(
        [
            ("Steps", f"{plan.steps:,} of {settings['global_batch_size']} {unit}"),
            work,
            ("Parameters", f"{plan.parameters:,}"),
            ("Trainable", f"{plan.trainable_parameters:,} ({plan.active_parameters:,} at once)"),
            *_micro_batch_rows(plan),
            (f"Device memory ({plan.device})", f"{console.size(plan.device_memory)} per worker: {verdict}"),
            *((f"  {use}", console.size(size)) for use, size in plan.memory.items() if size),
            ("Host memory", host),
            ("Disk", f"up to {console.size(plan.disk)}; a checkpoint writes {console.size(plan.checkpoint)}"),
        ]
    )


def _verdict(needed: int, capacity: int) -> str:
    if needed > capacity:
        return f"does NOT fit in {console.size(capacity)}"
    if needed > strategy.USABLE_SHARE * capacity:
        return f"fits in {console.size(capacity)}, but with under a tenth to spare, so it may run out"
    return f"fits in {console.size(capacity)}"


def _micro_batch_rows(plan: Plan) -> list[tuple[str, str]]:
    tiers = [Tier(tier["tokens"], ActivationPolicy(**tier["policy"])) for tier in plan["tiers"]]
    size = plan.micro_batch_tokens
    largest = plan["largest_micro_batch"]
    rows = [("Micro-batch", f"{size:,} tokens, {summary.savings(strategy.policy_for(tiers, min(size, largest)))}")]
    if largest > size:
        savings = summary.savings(strategy.policy_for(tiers, largest))
        rows.append(("Longer rows", f"one at a time; the longest has {largest:,} tokens, {savings}"))
    if plan["length_that_fits"]:
        rows.append(("Length that fits", f"--max_length {plan['length_that_fits']}"))
    return rows
