"""One attempt at a run, from loading the model to saving the result. `Trainer.run` is the program."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from trainer.distributed import machine as machines
from trainer.distributed.ranks import Ranks
from trainer.errors import CommandError, RewardError, Stopped, TrainingError, first_line
from trainer.model.generation.generator import Generator
from trainer.model.loading.file_guard import ModelFileGuard
from trainer.run import kept_data, relay
from trainer.run.folder import RunFolder
from trainer.run.metrics import Line
from trainer.run.record import Ending, Record, Status
from trainer.run.scores import SOURCE_PREFIX
from trainer.runtime import allocator, console, environment
from trainer.runtime.signals import StopRequest
from trainer.training import checks, class_scores, final_save, summary
from trainer.training.build import build
from trainer.training.callbacks.base import Callback, RunInfo
from trainer.training.callbacks.progress import Progress
from trainer.training.callbacks.report import Report
from trainer.training.callbacks.samples import Samples
from trainer.training.callbacks.trackers import Tracking
from trainer.training.callbacks.user import Guarded
from trainer.training.logger import RunLogger
from trainer.training.optimizer import LossScale
from trainer.training.spec import RunSpec
from trainer.training.state import Checkpointer, TrainState

EVAL_PROMPT_TOKENS = 100
T = TypeVar("T")


class Trainer:
    """Every rank runs this in step with the others. `record` has earlier attempts if the run resumes."""

    def __init__(
        self,
        spec: RunSpec,
        folder: RunFolder,
        record: Record,
        base_files: ModelFileGuard,
        ranks: Ranks,
        stop: StopRequest,
        started: float,
    ) -> None:
        self.spec = spec
        self.settings = spec.settings
        self.objective = spec.objective
        self.steps = spec.sampler.steps
        self.folder = folder
        self.record = record
        self.base_files = base_files
        self.ranks = ranks
        self.stop = stop
        self.logger = RunLogger(folder, record, ranks.is_rank_0, started)
        self.state = TrainState(loss_scale=LossScale() if spec.settings.fp16 else None)
        self.first_step = 0
        self.signal = checks.SignalCheck(spec.objective, folder)

        console.say(summary.overview(spec, ranks.size))
        machines.configure(spec.machine, spec.settings)
        self.learner = build(spec, ranks, folder.masters)
        self.learner.is_stopping = lambda: bool(stop.reason)
        if self.learner.kernels is not None:
            record["settings"]["kernels"] = list(self.learner.kernels)
        self.checkpointer = Checkpointer(self.learner, self.logger, self.check_inputs)
        self.callbacks = self._callbacks()

    def _callbacks(self) -> list[Callback]:
        callbacks = [Progress(self.objective), Tracking(self.folder), *map(Guarded, self.spec.callbacks)]
        if self.settings.eval_samples:
            callbacks.append(Samples(self.spec, self.logger, self.generate))
        callbacks.append(Report(self.folder, self.record))
        return [callback for callback in callbacks if callback.on_every_rank or self.ranks.is_rank_0]

    def run(self, reward_was_fixed: bool = False) -> None:
        self._begin(reward_was_fixed)
        try:
            self._prepare()
            self._train()
            self._save_result()
        except BaseException as raised:
            # Weights or tokens that were overwritten in mid-step can show as divergence, or as almost any other error.
            error = raised if isinstance(raised, Stopped) else self._changed_input() or raised
            self._end("stopped" if isinstance(error, Stopped) else "failed", error)
            raise error from error.__cause__
        self._end("finished")
        self.ranks.barrier()
        relay.from_rank_0(
            self.ranks, self.folder.path, lambda: [self.folder.record_file.name, self.folder.metrics.name]
        )
        summary.show(self.spec, self.logger)

    # Beginning

    def _begin(self, reward_was_fixed: bool) -> None:
        """Restore the newest checkpoint, or clear the folder, and record this attempt."""
        self.check_inputs()
        attempts = self.record["starts"]
        checkpoints = self.checkpointer.files
        step = self.ranks.on_rank_0(checkpoints.newest_valid if attempts else self.folder.clear) or 0
        now = machines.environment(self.spec.machine, self.ranks.size)
        now |= {"attention": self.learner.runner.forward_path.backend, "kernels": self.record["settings"]["kernels"]}
        self.ranks.on_rank_0(self.folder.require_held)
        if step:
            self._resume(step, reward_was_fixed)
            if changes := environment.differences(attempts[-1], now, self.settings.elastic):
                console.notice(f"The run goes on, but not bit for bit as it would have: {'; '.join(changes)}.")
        self.spec.machine.flush()
        allocator.keep_freed_memory()
        self.stop.defer()
        self.ranks.on_rank_0(lambda: checkpoints.discard_after(step))
        self.ranks.on_rank_0(self.folder.remove_results)  # A result exists only while the run is finished.
        self.logger.begin_attempt(step, self.state.evaluated_step, now)

    def _resume(self, step: int, reward_was_fixed: bool) -> None:
        # First what needs the starting weights, which the checkpoint is about to replace.
        self._score_reference()
        if reward_was_fixed:  # It may have another scale now.
            self.record["rewarded_otherwise_until"] = self.checkpointer.files.state(step)["evaluated_step"]
            if self.spec.evaluates:
                self.record["base_losses"] = self._held_out_losses()
        self.state = self.checkpointer.restore(step)
        if self.settings.fp16 and not self.state.loss_scale:  # The run began on another kind of device.
            self.state.loss_scale = LossScale()
        self.first_step = step
        if self.state.evaluated_step <= self.record.get("rewarded_otherwise_until", -math.inf):
            self.state.forget_best()
        console.say(f"Resuming from step {step} of {self.steps}.")

    def _prepare(self) -> None:
        self.logger.note(kept_data=self.ranks.on_rank_0(lambda: kept_data.write(self.folder, self.spec.dataset)))
        if self.spec.answers and self.spec.answers["classes"]:
            self.logger.note(classes=self.spec.answers["classes"])
        self.checkpointer.files.prune(self.settings.save_total_limit, self.state.best_step)
        run = RunInfo(self.folder.path, self.settings, self.first_step, self.steps)
        for callback in self.callbacks:
            callback.on_start(run)
        if self.first_step == 0:
            self._score_reference()
            if "base_losses" not in self.record:
                self._score_base()

    def _score_reference(self) -> None:
        if checksums := self.objective.score_reference(self.learner.policy(self.check_stop), self.folder):
            self.check_inputs()
            self.record["reference"] = checksums

    def _score_base(self) -> None:
        """Record the losses that the result is compared with."""
        losses = {}
        with self.learner.method.as_stored() as differs_from_step_0:
            if self.objective.lowers_cross_entropy:
                losses["trained"] = self._loss_on_trained_examples()
            if self.spec.evaluates and (differs_from_step_0 or not self.settings.eval_on_start):
                losses |= self._held_out_losses()
        self.check_inputs()
        self.logger.note(base_losses=losses)

    # The loop

    def _train(self) -> None:
        try:
            self._evaluate_if_due()  # The previous attempt may have stopped during this evaluation.
            while not self._is_done():
                line = self.learner.train_step(self.state.step + 1, self.state.loss_scale, self.check_stop)
                self.state.step += 1
                self._log_step(line)
                self._evaluate_if_due()
                if self._save_is_due():
                    self.checkpointer.save(self.state)
            self.check_stop()
            self.checkpointer.save(self.state, wait=True)
        except (Stopped, RewardError):
            self.checkpointer.save(self.state, wait=True)
            raise
        finally:
            self.checkpointer.files.wait_without_collective()
        for callback in self.callbacks:
            callback.on_train_end()
        if self.state.step < self.steps:
            self.record["stopped_early"] = True
            console.say(
                f"Stopping early, at step {self.state.step}: no better {self.objective.main_metric.title} "
                f"within a patience of {self.settings.early_stopping_patience}."
            )

    def _is_done(self) -> bool:
        patience = self.settings.early_stopping_patience or math.inf
        return self.state.step >= self.steps or self.state.evaluations_since_best >= patience

    def _log_step(self, line: Line) -> None:
        step = self.state.step
        may_be_last = step == self.steps or (self.settings.early_stopping_patience and self._evaluation_is_due())
        is_logged = may_be_last or step % self.settings.logging_steps == 0
        self.logger.count_step(line, self.learner.example_losses)
        if is_logged:
            self.logger.log(line)
        for callback in self.callbacks:
            callback.on_step(line)
            if is_logged:
                callback.on_log(line)
        if self.ranks.is_rank_0:
            self.signal.observe(line)

    def _save_is_due(self) -> bool:
        interval = self.settings.steps_between_saves(self.spec.sampler.steps_per_epoch)
        if interval and self.state.step % interval == 0:
            return True
        is_time = 0 < self.settings.save_minutes <= self.checkpointer.minutes_since_save()
        # After a failed save or a changed input, save now: that raises the error before more steps are wasted.
        return self.ranks.any(is_time or self.checkpointer.files.has_failed or bool(self._changed_input()))

    # Evaluating

    def _evaluation_is_due(self) -> bool:
        step = self.state.step
        if step == 0:
            return self.settings.eval_on_start
        interval = self.settings.steps_between_evaluations(self.spec.sampler.steps_per_epoch)
        return step == self.steps or (interval > 0 and step % interval == 0)

    def _evaluate_if_due(self) -> None:
        step = self.state.step
        has_work = self.spec.evaluates or self.settings.eval_prompt
        if not (has_work and self._evaluation_is_due()) or self.state.evaluated_step == step:
            return
        line = self._evaluate()
        self.logger.log(line)
        for callback in self.callbacks:
            callback.on_evaluate(line)
        self.state.evaluated_step = step
        is_untrained = step == 0 or (step == 1 < self.steps and self.spec.schedule.learning_rate(1) == 0)
        if is_untrained or not self.settings.evaluation_decides:
            return
        if self.state.is_new_best(line["eval_loss"]) and self.settings.load_best_model_at_end:
            self.state.best_step = step
            self.checkpointer.save(self.state)

    def _evaluate(self) -> Line:
        offloads = self.learner.method.offloads_optimizer and self.spec.machine.has_gpu
        if offloads:
            self.learner.optimizer.offload(to_host=True)
        line: Line = {"step": self.state.step}
        if self.spec.evaluates:
            line |= self._score_held_out()
            if not math.isfinite(line["eval_loss"]):
                raise TrainingError(
                    f"Diverged: the held-out loss at step {self.state.step} is {line['eval_loss']}. "
                    "Lower --learning_rate."
                )
        if self.settings.eval_prompt:
            dataset = self.spec.dataset
            prompt = dataset.formatter.prompt_ids(self.settings.eval_prompt, as_text=dataset.is_plain_text)
            (line["generation"],) = self.generate([prompt], EVAL_PROMPT_TOKENS)
        if offloads:
            self.learner.optimizer.offload(to_host=False)
        return line

    def _score_held_out(self, is_result: bool = False) -> dict[str, float]:
        policy = self.learner.policy(self.check_stop, for_evaluation=True)
        return self.objective.evaluate(replace(policy, is_result=is_result), self.state.step)

    def _held_out_losses(self) -> dict[str, float]:
        scores = self._score_held_out()
        by_source = {name: loss for name, loss in scores.items() if name.startswith(SOURCE_PREFIX)}
        shares = {f"eval_{name}": scores[f"eval_{name}"] for name in self.objective.compared_shares}
        return {"held_out": scores["eval_loss"]} | by_source | shares

    def _loss_on_trained_examples(self) -> float:
        examples = self.spec.dataset.train.select(self.spec.sampler.spread())
        loss, _, tokens = self.learner.policy(self.check_stop, for_evaluation=True).cross_entropy(examples).sum(0)
        return float(loss / tokens)

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[str]:
        completions = self._with_generator(lambda generator: generator.greedy(prompts, max_new_tokens))
        return [completion.text for completion in completions]

    def _with_generator(self, work: Callable[[Generator], T]) -> T:
        """Every rank does the same work, and a signal to any stops all."""

        def raise_if_stopping() -> None:
            if self.stop.reason:
                raise Stopped

        results = []
        with suppress(Stopped):  # Ranks may be at different tokens, so they agree on it below.
            results.append(work(replace(self.learner.generator, between_tokens=raise_if_stopping)))
        if self.ranks.any(not results):
            self.check_stop()
        return results[0]

    # Ending

    def _save_result(self) -> None:
        method = self.learner.method
        self.learner.optimizer.forget(list(method.parameters.values()))
        self.spec.machine.flush()  # Or the logits of the last check would come on top of the heap that training kept.
        self._load_best()
        # From here on the model is the one that the user gets, so every last score and sample is that one's.
        if self.spec.evaluates and method.round_as_saved(final_save.saved_dtype(self.spec)):
            scores = self._score_held_out(is_result=True)
            self.check_inputs()
            self.logger.note(saved_scores=scores)
        if self.objective.lowers_cross_entropy:
            loss = self._loss_on_trained_examples()
            self.check_inputs()
            checks.check_loss(self.record.get("base_losses", {}).get("trained"), loss, self.spec)
        self.ranks.on_rank_0(lambda: self.signal.require(self.record["step"], self.first_step))
        if class_scores.are_measured(self.spec):
            answers, chosen = self._with_generator(lambda generator: class_scores.measure(self.spec, generator))
            self.check_inputs()
            self.spec = replace(self.spec, answers=answers)
            self.logger.note(class_scores=chosen)
        for callback in self.callbacks:
            callback.on_result()
        checksums = final_save.write_model(
            self.spec, method, self.logger, self.state.step, self.ranks, self.check_inputs
        )
        self.logger.note(best_step=self.state.best_step)
        self.ranks.on_rank_0(lambda: final_save.write_copies(self.settings, self.logger))
        if self.ranks.is_rank_0:
            self.folder.remove_masters()
        self.record["weights_sha256"] = checksums["weights_sha256"]
        self.record["result_files"] = checksums["result_files"]

    def _load_best(self) -> None:
        best = self.state.best_step
        if best is not None and best != self.state.step:
            self.checkpointer.restore_best_weights(best)
            metric = self.objective.main_metric
            value = metric.from_loss(self.state.best_loss or 0)
            console.say(f"Using the best weights: step {best}, held-out {metric.title} {value:.4f}.")

    def _end(self, status: Status, error: BaseException | None = None) -> None:
        ending: Ending = {}
        if error:
            ending = {"message": first_line(error), "out_of_memory": checks.is_out_of_memory(error)}
        if isinstance(error, RewardError):
            ending["failed_reward"] = " ".join(self.record.get("code", {}).values())
        ending["peak_memory"] = self.spec.machine.peak_memory()
        self.logger.end_attempt(status, self.state.step, ending)
        try:
            for callback in self.callbacks:
                callback.on_end(status)
            self.logger.write()
        except OSError:  # On a full disk, the record matters most, and the first error more than this one.
            with suppress(OSError):
                self.logger.write()
            if not error:
                raise
        finally:
            for callback in self.callbacks:
                callback.close()

    # Checks that all ranks make together, so each must call them equally often

    def check_stop(self) -> None:
        """Raise Stopped on all ranks if any must stop."""
        step = self.state.step
        reason = self.stop.reason
        # max_runtime and stop_at_step apply only after one step, so that every attempt makes progress.
        if not reason and self.first_step < step and not self._is_done():
            if self.settings.max_runtime and self.logger.runtime() >= self.settings.max_runtime:
                reason = "max_runtime"
            elif step == self.settings.stop_at_step:
                reason = "stop_at_step"
        if self.ranks.any(bool(reason)):
            reason = next(filter(None, self.ranks.gather(reason)))
            raise Stopped(f"Stopped by {reason} at step {step} of {self.steps}. The same command resumes.")

    def check_inputs(self) -> None:
        """Raise on all ranks if any rank's inputs changed. Nodes may have their own copies of the files."""
        if error := next(filter(None, self.ranks.gather(self._changed_input())), None):
            raise error

    def _changed_input(self) -> CommandError | None:
        """Nothing that was computed from changed model or token files may be saved."""
        try:
            self.base_files.require_unchanged()
            self.spec.dataset.require_unchanged()
        except CommandError as error:
            return error
        return None
