"""Trains one cell for real: a schedule, validation, checkpoints and logs, around the loop that trials time."""

import gc
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice, pairwise
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict as states

from attnbench import generators
from attnbench.attention.check.case import WrongError
from attnbench.config.schema import TrainSettings
from attnbench.config.secrets import stored_form
from attnbench.errors import InputError
from attnbench.fit import checkpoint, weights
from attnbench.fit.logs import History, Logs, Recorder
from attnbench.loop.feed import Feed
from attnbench.loop.forwarding import LOGGED_LOSSES
from attnbench.processes.messages import FitJob, Fitted
from attnbench.results.record import Fit
from attnbench.timing.finite_weights import require_finite_weights
from attnbench.timing.timer import Clock, Window
from attnbench.timing.window import trial_of
from attnbench.verify.calls import CheckAfterWindow
from attnbench.workloads.model import ModelWorkload
from attnbench.workloads.set_up import set_up

CHECKPOINT = "checkpoint.pt"

_REPORT_SECONDS = 2.0
_LOOK_EVERY = 10  # steps; ranks have to agree on what to do next
_UNTIMED_STEPS = 10
_TIMED_STEPS = 1000  # the latest ones
_FINAL_RATE = 0.1
_VALIDATION_SEED = 1 << 33
_NO_VALIDATION_LOSS = (
    f"validation_step returned no loss and logged none of {', '.join(LOGGED_LOSSES)}, so there is no validation curve."
)
_WHOLE = states.StateDictOptions(full_state_dict=True, cpu_offload=True)


def learning_rate(step: int, settings: TrainSettings) -> float:
    """Give the rate of a step, counted from 1: a linear rise, then a cosine down to a tenth."""
    warmup = settings.steps // 10 if settings.warmup is None else settings.warmup
    if step <= warmup:
        return settings.lr * step / warmup
    fallen = (1 - math.cos(math.pi * (step - warmup) / (settings.steps - warmup))) / 2
    return settings.lr * (1 - (1 - _FINAL_RATE) * fallen)


def train(job: FitJob, connection: Connection) -> None:
    workload = set_up(job)
    assert isinstance(workload, ModelWorkload)
    Fitting(workload, job, connection).run()


class Fitting:
    def __init__(self, workload: ModelWorkload, job: FitJob, connection: Connection) -> None:
        self.workload, self.job, self.connection = workload, job, connection
        self.settings, self.ranks, self.clock = workload.config.train, workload.ranks, Clock(workload.device)
        on_training = workload.require_trainable()
        own = file if (file := job.folder / CHECKPOINT).exists() else None
        self.stored, self.notes = weights.start(workload, own)
        self.notes += on_training
        self.history = History(**self.stored["history"]) if self.stored else History()
        self.step = len(self.history.losses)
        with workload.kept_as_it_is():
            workload.use(workload.backend)
            self.check = CheckAfterWindow(workload, first=True)
            self.check.warm_up()
        if workload.build_again():
            weights.start(workload, own)
        self.validation_batches = (
            workload.batches(_VALIDATION_SEED, "validation") if workload.has_validation() else None
        )
        workload.feed.switch_to(workload.batches(self.settings.seed, "train"), self.step * self.settings.accumulate)
        self.loop = workload.loop = workload.new_loop(self.step, self.settings.steps)
        self._reported = time.monotonic()

    def run(self) -> None:
        self.logs = Logs(self.job.folder, self.history) if self.ranks.index == 0 else None
        self.loop.run(self._steps())

    def _steps(self) -> Iterator[None]:
        settings, first = self.settings, self.step
        if any(each.interval != "step" or each.reduce_on_plateau for each in self.loop.trainer.lr_scheduler_configs):
            raise InputError(
                'fit has no epochs, so its scheduler would never step. Give it "interval": "step"', key="model.name"
            )
        self._restore()
        recorder, stopping = Recorder(self.clock, self.history), False
        while self.step < settings.steps and not stopping:
            rate = self._set_rate(self.step + 1)
            yield
            self.step += 1
            assert self.loop.last_loss is not None
            recorder.add(self.loop.trainer.strategy.reduce(self.loop.last_loss.float()), rate)
            if self.step == first + 2:
                recorder.collect(wait=True)
                gc.collect()  # as in a trial
                gc.freeze()
                recorder.resume()
            last = self.step == settings.steps
            report, stopping = self._agree()
            validates = self.validation_batches is not None and (last or self.step % settings.validate_every == 0)
            saves = last or stopping or self.step % settings.checkpoint_every == 0
            if not (report or validates or saves):
                continue
            recorder.collect(wait=validates or saves)
            self._require_finite()
            if validates or saves:  # which wait for the device anyway
                require_finite_weights(self.loop.trainer.optimizers)
            if validates:
                self._validate()
            if last:
                self.loop.end_training()
            if saves:
                self._save()
            self._report()
            if validates or saves:
                recorder.resume()
        self._finish(first)

    def _agree(self) -> tuple[bool, bool]:
        """Whether to report progress, and whether to stop."""
        if self.ranks.count > 1 and self.step % _LOOK_EVERY:
            return False, False
        wish = self.ranks.highest(2 if self.connection.poll() else time.monotonic() > self._reported + _REPORT_SECONDS)
        return wish > 0, wish == 2

    def _set_rate(self, step: int) -> float:
        groups = self.loop.trainer.optimizers[0].param_groups
        if not self.loop.module.has_own_optimizer:
            for group in groups:
                group["lr"] = learning_rate(step, self.settings)
        return float(groups[0]["lr"])

    def _require_finite(self) -> None:
        if not math.isfinite(sum(self.history.losses)):
            step = next(n for n, loss in enumerate(self.history.losses, 1) if not math.isfinite(loss))
            raise WrongError(f"the loss became {self.history.losses[step - 1]} in step {step}. Lower train.lr")

    @torch.no_grad()
    def _validate(self) -> None:
        assert self.validation_batches is not None
        feed = Feed(self.ranks)
        feed.switch_to(self.validation_batches)
        with generators.kept():
            losses = self.loop.validation_losses(islice(feed, self.settings.validation_batches))
        if losses:
            mean = self.loop.trainer.strategy.reduce(torch.stack(losses).float().mean())
            self.history.validation[self.step] = float(mean)
        elif _NO_VALIDATION_LOSS not in self.notes:
            self.notes.append(_NO_VALIDATION_LOSS)

    def _weights(self) -> dict[str, Any]:
        whole = states.get_model_state_dict(self.loop.wrapped, options=_WHOLE)
        return {name.removeprefix("model."): tensor for name, tensor in whole.items()}

    def _save(self) -> None:
        trainer = self.loop.trainer
        contents = {
            "step": self.step,
            "config": stored_form(self.workload.config),
            "model": self._weights(),
            "optimizer": states.get_optimizer_state_dict(self.loop.wrapped, trainer.optimizers, options=_WHOLE),
            "schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "precision": trainer.precision_plugin.state_dict(),
            "random": self.ranks.gather(generators.torch_state(self.workload.device)),
            "other_random": self.ranks.gather(generators.besides_torch()),
            "history": asdict(self.history),
        }
        if self.ranks.index == 0:
            checkpoint.save(contents, self.job.folder / CHECKPOINT)

    def _restore(self) -> None:
        trainer, stored, device = self.loop.trainer, self.stored, self.workload.device
        if stored is None:
            generators.seed_all(self.settings.seed + self.ranks.index)  # each rank drops other units
            return
        options = states.StateDictOptions(full_state_dict=True)
        states.set_optimizer_state_dict(self.loop.wrapped, trainer.optimizers, stored["optimizer"], options=options)
        for each, state in zip(trainer.lr_scheduler_configs, stored["schedulers"], strict=True):
            each.scheduler.load_state_dict(state)
        if stored["precision"]:
            trainer.precision_plugin.load_state_dict(stored["precision"])
        self.loop.feed.catch_up()
        if self.ranks.index < len(stored["random"]):
            generators.restore_torch(stored["random"][self.ranks.index], device)
        if self.ranks.index < len(stored["other_random"]):
            generators.restore_besides_torch(stored["other_random"][self.ranks.index])
        self.stored = None

    def _record(self) -> Fit:
        return Fit(steps=self.step, curve=self.history.curve(), validation=self.history.validation_curve())

    def _report(self) -> None:
        if self.logs:
            with generators.kept():  # the first write imports tensorboardX, and with it Comet, which draws numbers
                self.logs.write()
        self.connection.send(self._record())
        self._reported = time.monotonic()

    def _check_again(self) -> None:
        """The check runs the model to find its calls, which a module that has been told of its end does not expect."""
        if self.workload.config.strategy != "fsdp":  # under FSDP it does not
            self.workload.module.zero_grad()  # this makes room for a second model
            self.workload.build_again()
        self.check.run()

    def _finish(self, first: int) -> None:
        if self.step >= self.settings.steps and self.settings.export:
            whole = self._weights()
            if self.ranks.index == 0:
                weights.export(self.workload, whole, self.job.folder / "transformers")
        if self.logs:
            self.logs.close()
        # The speed is that of this process's steps, once they have settled; or of the last one, if it made none.
        count = min(_TIMED_STEPS, max(1, self.step - first - _UNTIMED_STEPS, (self.step - first) // 2))
        times = [0.0, *self.history.seconds][-count - 1 :]
        window = Window(times[-1] - times[0], [round(1000 * (b - a), 4) for a, b in pairwise(times)])
        trial = trial_of(
            self.workload, window, round=0, warmup_steps=self.step - count, steady=True, loss=self.history.losses[-1]
        )
        if self.step >= self.settings.steps:
            self.loop.tear_down()
            self._check_again()
        if self.step == first:
            self.notes.append(f"Nothing was trained: the checkpoint is at step {first}, and train.steps is the total.")
        self.connection.send(Fitted(self._record(), trial, self.notes))
