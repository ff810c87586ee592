"""Learn from a reward, by moving towards the better completions of each group: GRPO. For each sampled token:

    loss = -advantage * ratio + beta * kl * ratio
    kl   = exp(reference - logp) - (reference - logp) - 1

Each sample trains once, so the policy ratio is 1, with the gradient of logp, and TRL's clipping never acts.
If a server has sampled, each token's loss is weighted by min(our probability / the server's, 3).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.data.batching.sampler import Sampler
from trainer.data.dataset import Dataset
from trainer.model.transfer import send
from trainer.objectives.base import Loss, Policy, Unit
from trainer.objectives.rollouts import CompletionInfo, RolloutObjective
from trainer.run.metrics import Line
from trainer.settings.commands.grpo import GrpoSettings, RewardSettings
from trainer.settings.commands.preference import ReferenceSettings

LARGEST_CORRECTION = 3.0


class Grpo(RolloutObjective):
    settings_groups = (RewardSettings, ReferenceSettings)
    metrics = ("kl", "sampler_gap", "compared_tokens")

    def __init__(self, dataset: Dataset, sampler: Sampler, settings: GrpoSettings) -> None:
        super().__init__(dataset, sampler, settings)
        self.keeps_starting_weights = settings.beta > 0

    def before_step(self, units: list[Unit], policy: Policy) -> list[Unit]:
        if not self.settings.beta:
            return [unit for unit in units if unit.extra.advantage]  # The others have no gradient.
        references = policy.starting_log_probs(units, self.temperature)
        return [
            Unit(unit.sequences, unit.extra._replace(reference=reference))
            for unit, reference in zip(units, references, strict=True)
        ]

    def loss(self, log_probs: Sequence[Tensor], unit: Unit) -> Loss:
        (logp,) = log_probs
        completion: CompletionInfo = unit.extra
        ratio = (logp - logp.detach()).exp()
        metrics: dict[str, Tensor | float] = {"kl": 0.0, "sampler_gap": 0.0, "compared_tokens": len(logp)}
        if completion.sampler is not None:
            mismatch = logp.detach() - send(completion.sampler, logp.device, torch.float32)
            ratio = ratio * mismatch.exp().clamp(max=LARGEST_CORRECTION)
            metrics["sampler_gap"] = mismatch.abs().sum()
        if completion.reference is None:
            return -completion.advantage * ratio.sum(), metrics
        gap = send(completion.reference, logp.device, torch.float32) - logp
        kl = ((gap.exp() - gap - 1) * ratio).sum()
        return self.settings.beta * kl - completion.advantage * ratio.sum(), metrics | {"kl": kl}

    def reported(self, metrics: dict[str, float]) -> dict[str, float]:
        """Completions without an advantage aren't computed, so the gap is a mean over the others."""
        ours = Grpo.metrics
        reported = {name: value for name, value in metrics.items() if name not in ours}
        if self.settings.beta and "kl" in metrics:
            reported["kl"] = metrics["kl"]
        if self.settings.sampler_endpoint and metrics.get("compared_tokens"):
            reported["sampler_gap"] = metrics["sampler_gap"] / metrics["compared_tokens"]
        return reported

    def explain_no_signal(self, line: Line) -> str | None:
        if line["equal_groups"] < 1:
            return None
        if "reward" not in line:
            return "every reward function abstained, so nothing was learned. Check the columns that they read."
        cause = f"all answers to a prompt got the same reward (mean {line['reward']:.3g}), so nothing was learned."
        if line["cut_answers"] > 0.5:
            cause += f" {line['cut_answers']:.0%} of the answers were cut: raise --max_completion_length."
        return (
            f"{cause} If they all fail, add a reward for partial success or for the format, put examples in the "
            "prompt, or train with `lora` first. If they all pass, use harder prompts. A higher --temperature or "
            "--num_generations gives more variety."
        )
