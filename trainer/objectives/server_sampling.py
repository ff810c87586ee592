"""`--sampler_endpoint`: lend the server each step's adapter, and make sure that it is sampling from our model."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from torch import Tensor

from trainer.data.templates.formatter import Formatter
from trainer.errors import UsageError
from trainer.model.generation.remote_sampler import RemoteSampler
from trainer.model.generation.requests import Prompt, SamplingParams
from trainer.objectives.base import Policy, Unit
from trainer.respondents import connection
from trainer.run.folder import RunFolder
from trainer.settings.commands.grpo import RewardSettings
from trainer.storage import files

PROBE = "Tell me a story."  # A model is unsure of its next tokens here, so two models differ most.
PROBE_SAMPLING = SamplingParams(32, temperature=1, copies=4)
LARGEST_GAP = 0.1  # The mean difference in log-probability. bf16 explains about a fifth of it.


class ServerSampling:
    def __init__(self, settings: RewardSettings, folder: RunFolder, formatter: Formatter) -> None:
        url = str(settings.sampler_endpoint)
        self._sampler = RemoteSampler(url, connection.read_key(settings.key_variable(url)), adapter="")
        self._folder = files.temporary_path(folder.path / "sampler")
        self._formatter = formatter
        self._is_checked = False

    @contextmanager
    def lending(self, policy: Policy) -> Iterator[RemoteSampler]:
        """Every rank must call it."""
        ranks = policy.ranks
        sampler = replace(self._sampler, adapter=ranks.on_rank_0(lambda: f"tunecrate-{uuid.uuid4().hex}"))
        try:
            ranks.on_rank_0(lambda: self._load(policy, sampler))
            if not self._is_checked:
                self._require_same_model(policy, sampler)
            yield sampler
        finally:
            if ranks.is_rank_0:
                sampler.unload()
                shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self, policy: Policy, sampler: RemoteSampler) -> None:
        self._folder.mkdir(exist_ok=True)
        policy.write_adapter(self._folder)
        sampler.load(self._folder)

    def _require_same_model(self, policy: Policy, sampler: RemoteSampler) -> None:
        """Before it gets any row."""
        prompt = self._formatter.prompt_ids(PROBE)
        samples = policy.ranks.on_rank_0(lambda: sampler.episodes([Prompt(prompt, (0,))], PROBE_SAMPLING))

        def gap(log_probs: Sequence[Tensor], unit: Unit) -> Tensor:
            return (log_probs[0].cpu() - log_probs[0].new_tensor(unit.extra, device="cpu")).abs().mean()[None]

        difference = np.inf
        if max(max(sample.ids) for sample in samples) < len(self._formatter.tokenizer):
            units = [Unit((sample.after(prompt),), sample.log_probs) for sample in samples]
            difference = float(policy.measure(units, gap, 1).mean())
        if not difference <= LARGEST_GAP:
            raise UsageError(
                f"{sampler.url} has another base than this run: its log-probabilities differ from ours by "
                f"{difference:.2f} a token. Serve the run's own base, unquantized."
            )
        self._is_checked = True
