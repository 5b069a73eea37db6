"""Generated faults that show in one use of a call spoil no update, under `use`, `exec` and `run`.

`FAULTS=224` tries them all.
"""

import os
import random
import subprocess
import sys
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pytest
import torch

import attnbench
from attnbench.attention import Attention, Pattern, register, registry
from attnbench.attention.check import WrongError
from attnbench.attention.check.examples import EXAMPLES
from tests.attention.test_backends import matrix
from tests.helpers import installed, usual_dtype
from tests.script.helpers import rank
from tests.verify import used_so
from tests.verify.generated_faults import FAULTS_OF_USE, HOW, Faulty

STEPS = 3
SAMPLE = random.Random(0).sample(FAULTS_OF_USE, min(int(os.environ.get("FAULTS", "20")), len(FAULTS_OF_USE)))
PLUGIN = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from attnbench.attention import register
from tests.verify.generated_faults import Faulty
for number, fault in enumerate({{faults}}):
    register(f"generated_{{{{number}}}}", supports={{{{"causal"}}}})(Faulty(*fault))
"""


def attention_with(fault, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register("generated", supports={"causal"})(Faulty(*fault))
    return Attention(Pattern(causal=True), "generated")


def are_right(updates, how):
    honest = used_so.train(used_so.sdpa, how, len(updates), [])
    pairs = zip(chain(*updates), chain(*honest), strict=True)
    return all(torch.allclose(x, y, rtol=1e-4, atol=1e-4) for x, y in pairs)


def changes_the_training(fault, monkeypatch):
    return not are_right(used_so.train(attention_with(fault, monkeypatch), fault[2], STEPS, []), fault[2])


def under_use(fault, how, monkeypatch):
    attnbench.use(module := attention_with(fault, monkeypatch), "generated")
    with suppress(WrongError):
        used_so.train(module, how, STEPS, updates := [])
    return updates


@pytest.mark.parametrize("how", HOW)
def test_each_use_shows_a_fault_and_refuses_no_honest_backend(how, monkeypatch):
    assert changes_the_training(("scale off by 5%", "dk", how), monkeypatch)
    assert len(under_use((), how, monkeypatch)) == STEPS


@pytest.mark.parametrize(("name", "label", "device"), list(matrix(["causal", "causal linear"])))
def test_no_use_refuses_a_built_in_backend(name, label, device):
    pattern, kind = EXAMPLES[label][0], {"device": device, "dtype": usual_dtype(device)}
    installed(name, device)
    for how in HOW:
        attnbench.use(module := Attention(pattern, name), name)
        assert len(used_so.train(module, how, STEPS, [], channels=64, **kind)) == STEPS


@pytest.mark.parametrize("fault", SAMPLE, ids=", ".join)
def test_under_use(fault, monkeypatch):
    assert are_right(under_use(fault, fault[2], monkeypatch), fault[2])


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("fault", SAMPLE, ids=", ".join)
def test_under_exec(fault, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN.format(faults=[fault]))
    script = [sys.executable, used_so.__file__, fault[2], str(STEPS), str(tmp_path / "updates.pt")]
    command = [sys.executable, "-m", "attnbench", "exec", "generated_0", "--plugin", str(plugin), "--", *script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    updates = torch.load(tmp_path / "updates.pt")
    assert len(updates) == STEPS or "generated_0 is wrong" in done.stderr
    assert are_right(updates, fault[2])


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("how", HOW)
def test_under_run(how, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faults = [(), *(fault for fault in SAMPLE if fault[2] == how and changes_the_training(fault, monkeypatch))]
    Path("plugin.py").write_text(PLUGIN.format(faults=faults))
    names = [f"generated_{number}" for number in range(len(faults))]
    run = rank([sys.executable, used_so.__file__, how, "100000"], "plugins=[plugin.py]", f"attention={','.join(names)}")
    status = {cell.config.attention: cell.status for cell in run.cells}
    assert [status[name] for name in names] == ["ok"] + ["wrong"] * (len(faults) - 1)
