"""`fit` trains a LightningModule as Lightning's own Trainer does, or refuses it."""

import gc
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch

from attnbench.attention.intercept.dispatch import redirect_to
from attnbench.errors import InputError
from attnbench.fit import checkpoint
from attnbench.fit.train import Fitting
from attnbench.loop import hooks
from attnbench.runner.resume import config_to_resume
from attnbench.user_code import function_named
from attnbench.workloads.lightning_module import with_lightnings_defaults
from attnbench.workloads.set_up import make_workload
from tests.helpers import CPU, cells_of

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

MODELS = Path(__file__).with_name("lightning_models.py")
VALIDATION = {"validate_every": 3, "validation_batches": 2}


@pytest.fixture(autouse=True)
def without_traces(monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(gc, "collect", lambda *_: None)  # it takes longer than these trainings
    yield
    redirect_to(None)


def named(name):
    return function_named(f"{MODELS}:{name}", "model")


def calls():
    """The list in which `Watched` notes its hooks."""
    return named("batches").__globals__["CALLS"]


def config_of(name, args=None, data="batches", **config):
    model = {"name": f"{MODELS}:{name}", "args": args or {}}
    (cell,) = cells_of({"model": model, "data": {"name": f"{MODELS}:{data}" if data else "synthetic"}} | config)
    return cell.config


def fitting(folder, config):
    workload = make_workload(config, CPU, folder / "data")
    return Fitting(workload, SimpleNamespace(folder=folder), SimpleNamespace(poll=lambda: False, send=lambda _: None))


def fit(folder, name, **train):
    training = fitting(folder, config_of(name, train=VALIDATION | train))
    training.run()
    return checkpoint.load(folder / "checkpoint.pt")


def under_lightning(name, steps, accumulate=1, clip=None):
    redirect_to(None)
    torch.manual_seed(0)
    module, batches = named(name)(), named("batches")
    trainer = lightning.Trainer(
        accelerator="cpu",
        barebones=True,
        max_steps=steps,
        accumulate_grad_batches=accumulate,
        gradient_clip_val=clip,
        val_check_interval=VALIDATION["validate_every"] * accumulate,
        limit_val_batches=VALIDATION["validation_batches"],
    )
    loaders = (torch.utils.data.DataLoader(batches(split), batch_size=None) for split in ("train", "validation"))
    trainer.fit(module, *loaders)
    return module.state_dict()


@pytest.mark.parametrize("train", [{}, {"accumulate": 3}, {"clip": 1.0}], ids=str)
def test_the_weights_are_lightnings_also_after_resuming(train, tmp_path):
    expected = under_lightning("Distilling", 6, **train)
    whole = fit(tmp_path / "whole", "Distilling", steps=6, **train)
    torch.testing.assert_close(whole["model"], expected)
    assert list(whole["history"]["validation"]) == [3, 6]
    fit(tmp_path / "half", "Distilling", steps=3, **train)
    resumed = fit(tmp_path / "rest", "Distilling", steps=6, resume=str(tmp_path / "half/checkpoint.pt"), **train)
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)


@pytest.mark.usefixtures("dynamos_own_guards")
def test_a_compiled_module_follows_its_later_edits(tmp_path):
    expected = under_lightning("Edited", 9)
    fitting(tmp_path, config_of("Edited", train=VALIDATION | {"steps": 9}, compile="aot_eager")).run()
    torch.testing.assert_close(checkpoint.load(tmp_path / "checkpoint.pt")["model"], expected)


def test_every_honoured_hook_is_called_as_lightning_calls_it(tmp_path):
    calls().clear()
    weights = under_lightning("Watched", 6, accumulate=2, clip=0.5)
    expected = calls().copy()
    assert {name for name, *_ in expected} == set(hooks.HONOURED)
    calls().clear()
    stored = fit(tmp_path, "Watched", steps=6, accumulate=2, clip=0.5)
    built = len(hooks.AT_BUILD)  # the checks before and after the training each build a module of their own
    assert calls()[built:-built] == expected
    torch.testing.assert_close(stored["model"], weights)


def test_a_timed_step_has_its_hooks(tmp_path):
    workload = make_workload(config_of("Watched"), CPU, tmp_path / "data")
    workload.use(workload.backend)
    workload.open_batches(0)()

    def steps():
        yield
        calls().clear()
        yield
        in_a_step.extend(calls())

    in_a_step = []
    workload.run(steps())
    assert in_a_step[0] == ("on_train_batch_start", 1, True, False, 1)
    assert ("training_step", 2, 1) in in_a_step  # the recording's passes are not counted
    assert in_a_step[-1] == ("on_train_batch_end", 2, True, False, 1)
    assert "on_train_end" not in {name for name, *_ in calls()}


def test_every_other_hook_is_refused_by_name(tmp_path):
    others = set(hooks.hooks_of_a_fit()) - set(hooks.HONOURED)
    assert {"configure_callbacks", "on_save_checkpoint", "train_dataloader"} < others
    for name in [*others, "training_epoch_end"]:
        with pytest.raises(InputError, match=f"{name} cannot be honoured") as refusal:
            fitting(tmp_path, config_of("with_hooks", {"names": [name]}, data=None))
        assert "does not know" not in str(refusal.value)
    with pytest.raises(InputError, match="validation_step cannot be honoured: there is no held-out data"):
        fitting(tmp_path, config_of("Distilling", data="training_batches"))


@pytest.mark.parametrize(("train", "clip"), [({}, None), ({"clip": 1.0}, 1.0)])
def test_a_run_that_goes_on_in_its_folder_clips_as_before(train, clip):
    given = config_of("Distilling", train=train)
    stored = SimpleNamespace(id="a", config=type(given).model_validate(given.model_dump(by_alias=True)))
    resumed = config_to_resume(stored, SimpleNamespace(cells=[SimpleNamespace(id="a", config=given)]))
    assert with_lightnings_defaults(resumed).train.clip == clip
