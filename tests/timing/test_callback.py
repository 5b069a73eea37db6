import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import attnbench
from attnbench.timing.timer import Clock
from tests.workloads.own_models import Lit

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Slow(Lit):
    """Its steps move a clock of its own."""

    now = 0.0

    def training_step(self, batch, batch_idx):
        self.now += 0.02
        return self.net(batch["input_ids"], batch["labels"])

    def validation_step(self, batch, batch_idx):
        self.now += 1


def fit(module, callback, device, validate=False, **options):
    ids = torch.randint(100, (2, 16))
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.arange(16) < torch.tensor([[16], [4]])}
    batch = {name: x.to(device) for name, x in batch.items()}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(max_epochs=1, accelerator=device.type, devices=1, callbacks=callback, **quiet | options)
    trainer.fit(
        module,
        torch.utils.data.DataLoader([batch] * 24, None),
        torch.utils.data.DataLoader([batch], None) if validate else None,
    )


def test_steps_real_tokens_and_flops_without_validation_time(device, tmp_path, monkeypatch):
    module = Slow()
    monkeypatch.setattr(Clock, "host", lambda clock: module.now)
    callback, logger = attnbench.Throughput(every=4, warmup=2), CSVLogger(tmp_path)
    fit(module, [callback], device, True, accumulate_grad_batches=2, val_check_interval=16, logger=logger)
    assert [figures["step"] for figures in callback.history] == [6, 8]
    flops = 3 * (2 * 32 * (128 * 384 + 128 * 100) + 4 * 2 * 128 * (16 * 17 // 2))
    for figures in callback.history:
        if device.type == "cpu":  # a GPU has a clock of its own
            assert figures["it_per_s"] == pytest.approx(1 / (2 * 0.02))
        assert figures["tokens_per_s"] == pytest.approx(figures["it_per_s"] * 2 * 20)
        assert figures["mfu"] * callback._peak == pytest.approx(figures["it_per_s"] * 2 * flops)
        assert figures["peak_memory_bytes"] > 0
    assert "throughput/it_per_s" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()


def test_compiled_code_gets_no_mfu_unless_its_flops_are_given():
    counting, told = attnbench.Throughput(4, 2), attnbench.Throughput(4, 2, flops=lambda batch: 1e6)
    module = Slow()
    module.net = torch.compile(module.net, backend="aot_eager")
    with pytest.warns(UserWarning, match="gives no MFU, since compiled code cannot be counted"):
        fit(module, [counting, told], torch.device("cpu"))
    assert ("mfu" in counting.history[0], "mfu" in told.history[0]) == (False, True)


@pytest.mark.gpu
def test_no_step_waits_for_the_gpu(monkeypatch):
    class Strict(attnbench.Throughput):
        def on_train_batch_end(self, *arguments):
            with monkeypatch.context() as patch:
                patch.delattr(torch.cuda, "synchronize")
                torch.cuda.set_sync_debug_mode("error")
                super().on_train_batch_end(*arguments)
                torch.cuda.set_sync_debug_mode("default")

    callback = Strict(4, 2)
    fit(Slow(), [callback], torch.device("cuda"))
    assert len(callback.history) == 5
