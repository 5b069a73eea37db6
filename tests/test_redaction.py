"""No secret is stored or shown, and nothing else is hidden. All keys here are made up."""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import attnbench
from attnbench.cli import main
from attnbench.command_line import script_name
from attnbench.config.expand import as_is_rows
from attnbench.config.experiment import Experiment
from attnbench.config.secrets import secrets_of
from attnbench.errors import InputError
from attnbench.processes.logs import MAX_BYTES, LogWriter
from attnbench.redaction import placeholders_in, redact, redact_tree, secrets_in
from attnbench.report.markdown import markdown
from attnbench.results import store
from attnbench.results.record import Cell
from attnbench.results.summary import summarise
from attnbench.runner.folder import RunFolder
from attnbench.script import discreet_pickle
from tests.helpers import QUICK, cells_of
from tests.results.made_up import add_trial, planned, timed

KEY = "FAKEq7Zx81kQ"
HEX = "fa4e0123456789abcdef0123456789abcdef0123"
EARLIER = Path(__file__).parent / "results" / "with-secrets.json"  # as adceae0 stored it


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("attnbench.redaction._remembered", {})


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, "".join(capsys.readouterr())


def files_with(word, folder):
    return [file for file in Path(folder).rglob("*") if file.is_file() and word.encode() in file.read_bytes()]


# Each has § for the secret, and then the secret if it is not KEY.
WITH_A_SECRET = [
    "run_clm.py --model_name_or_path gpt2 --token §",
    "run_clm.py --push_to_hub --hub_token=§ --hub_model_id me/model",
    "train.py --use_auth_token §",
    "tune download meta-llama/Llama-2-7b-hf --hf-token § --output-dir out",
    "litgpt download --access_token=§",
    "train_network.py --wandb_api_key § --huggingface_repo_id me/lora",
    "train_network.py --huggingface_token=§",
    "swift sft --swanlab_token §",
    "train.py --api-key §",
    "train.py -apiKey §",
    "train.py --key §",
    "train.py wandb.key=§ trainer.max_steps=10",
    "train.py +logger.comet.api_key=§",
    "train.py --trainer.logger.init_args.api_key §",
    "env HF_TOKEN=§ python train.py",
    "env HF_TOKEN_2=§ MY_OWN=1 python train.py",
    "env AWS_SECRET_ACCESS_KEY=§ python train.py",
    ("env AWS_SECRET_ACCESS_KEY=§ python train.py", "/FAKEalrXUtnFEMI/K7MDENG/bPxRfiCYFAKEKEY"),
    "docker run -e WANDB_API_KEY=§ image",
    "sbatch --export=ALL,HF_TOKEN=§,N=3 job.sh",
    "bash -c 'HF_TOKEN=§ python train.py --lr 1'",
    "bash -c 'export DB_PASS=§; python train.py'",
    "bash -c 'python train.py --password \"§\" | tee log'",
    "bash -c \"python train.py --password '§' --lr 1\"",
    "bash -c 'huggingface-cli login --token § && python train.py'",
    ("bash -c 'wandb login --relogin § && python train.py'", HEX),
    "bash -c 'curl -u me:§ https://example.invalid/x'",
    "lm_eval --model_args pretrained=gpt2,token=§,dtype=float16",
    """train.py --storage_options '{"anon": false, "secret": "§"}'""",
    """train.py --config '{"wandb":{"api_key":"§"},"lr":1}'""",
    r"""bash -c 'train.py --config "{\"token\": \"§\"}"'""",
    "train.py --header 'Authorization: Bearer §'",
    "train.py --header 'X-Api-Key: §'",
    "train.py --data 'pipe:curl -s -L https://me:§@example.invalid/{00..99}.tar'",
    "train.py --storage postgresql://optuna:§@example.invalid:5432/db",
    ("train.py --storage redis://:§@example.invalid", "p@ssFAKE"),
    "train.py --data 'https://example.invalid/x?sv=2022&sig=§&sp=r'",
    "train.py --data 'https://example.invalid/x?X-Amz-Expires=60&X-Amz-Signature=§'",
    "train.py --data 'https://example.invalid/x?token=§&split=train'",
    "train.py --data 'https://example.invalid/x?key=§'",
    ("pip install git+https://§@example.invalid/me/repo", HEX),
    ("train.py §", "hf_" + "FAKEfake" * 4 + "AB"),
    ("train.py --judge §", "sk-proj-" + "FAKE0fake1" * 4),
    ("train.py --who=§", "ghp_" + "FAKE0fake" * 4),
    ("train.py --id §", "AKIA" + "FAKE" * 4),
    ("train.py --x §", "eyJGQUtFIjoxfQ.eyJGQUtFIjoyfQ.FAKEFAKEFAKE"),
    ("train.py --serp_key §", HEX),
    ("train.py --password §", "test"),
    ("train.py --password=§", "1234"),
    ("train.py '--password=§'", "FAKE horse, battery"),
    ("train.py --password '§'", 'FAKE"a\\b$c&d(e'),
]


@pytest.mark.parametrize("case", WITH_A_SECRET, ids=str)
def test_the_secret_of_a_command_is_hidden_and_the_rest_stays(case):
    line, secret = (case, KEY) if isinstance(case, str) else case
    template = shlex.split(line)
    words = [word.replace("§", secret) for word in template]
    secrets = secrets_in(words, {})
    assert secret in secrets
    hidden = redact_tree(words, secrets)
    (stand_in,) = placeholders_in(" ".join(hidden))
    assert hidden == [word.replace("§", stand_in) for word in template]
    assert redact_tree(hidden) == hidden
    for echo in (shlex.join(words), repr(words), json.dumps(words), " ".join(words)):
        assert secret[:6] not in redact(echo, secrets)


ORDINARY = [
    "train.py --tokenizer gpt2 --max_tokens=512 --tokens_per_batch 4096 --tokenizer_name EleutherAI/gpt-neox-20b",
    "train.py --pad_token '<pad>' --eos_token '<EOS_TOKEN>' --mask_token [MASK] --bot_token '<|bot|>' --token 512",
    "train.py --key_dim 64 --text_key text --key input_ids --num_key_value_heads=8 --checkpoint_key teacher",
    "train.py --use_auth_token --lr 3e-4 --token --fp16 --use_auth_token True --hf_token None",
    "train.py --use_auth_token facebook/opt-125m",
    "train.py --token_file path --api_key_file secrets/wandb2.txt --private_key ~/.ssh/id_ed25519",
    "textual_inversion.py --placeholder_token '<cat-toy>' --initializer_token toy --class_token sks",
    "train_dreambooth_lora_sdxl_advanced.py --token_abstraction TOK --num_new_tokens_per_abstraction 2",
    "pretrain_gpt.py --tokenizer-type GPT2BPETokenizer --json-key text --eod-mask-loss --calculate-per-token-loss",
    "pretrain_gpt.py --moe-token-dispatcher-type alltoall --apply-query-key-layer-scaling --seq-length 2048",
    "fairseq-train data-bin/wmt14 --max-tokens 4096 --bpe sentencepiece --truncate-source --lang-tok-style multi",
    "train_sft.py --input_key context_messages --output_key response --label_key answer2024 --chosen_key chosen",
    "-m verl.trainer.main_ppo data.prompt_key=prompt actor.ppo_max_token_len_per_gpu=24000 data.reward_fn_key=source",
    "main.py --csv-img-key filepath --csv-caption-key title --pretrained laion2b_s34b_b79k --siglip --sigma 0.00001",
    "main.py --model_key 'model|module' --cache_key run-2024-05-01 --metric_key eval/top1 --pass forward",
    "train.py model.eos_token_id=50256 model.bot_token_id=128000 model.decoder_start_token_id=0 --bypass Layer12",
    f"train.py --revision {HEX} --run_name sk-learn-baseline-experiment-12 --model hf_DistilBertForMaskedLM",
    "torchrun --rdzv_endpoint=localhost:29500 --rdzv_id=4f3c2a1b --nproc_per_node 8 train.py",
    "train.py --repo ssh://git@example.invalid:22/me/x --data abfss://training-data-2024@account.invalid/x",
    "train.py --data 'https://example.invalid:8080/a@b?split=train&key=text'",
    "bash -c 'HF_TOKEN=$HF_TOKEN python train.py --api-key \"$(cat key)\" --token ${TOKEN}'",
    "train.py wandb.key=${oc.env:WANDB_KEY} --hf_token={x} --data https://me:{x}@example.invalid",
    "python -c 'login(token=os.environ[\"T\"]); load(token=args.token)'",
    "env TOKENIZERS_PARALLELISM=false HF_HUB_DISABLE_IMPLICIT_TOKEN=1 OPENAI_API_KEY=EMPTY python train.py",
]


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_arguments_stay(line):
    words = shlex.split(line)
    assert secrets_in(words, {}) == []
    assert redact_tree(words) == words
    assert redact(line) == line


def test_the_secrets_of_an_environment():
    ordinary = {
        "TOKENIZERS_PARALLELISM": "false",
        "SSH_AUTH_SOCK": "/tmp/ssh-Xq81kQ7pZx/agent.4242",
        "PWD": "/Users/Me2/Project7",
        "OLDPWD": "/",
        "HF_TOKEN_PATH": "/run/secrets/hf",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/Service7.json",
        "MODEL_KEY": "gpt2-medium",
        "MAX_TOKENS": "1000000",
    }
    secret = {"HF_TOKEN": "FAKE1a", "MY_TOKEN": "my-fake-2", "PGPASSWORD": "test", "STRIPE_KEY": KEY}
    found = secrets_in([], ordinary | secret | {"HTTPS_PROXY": "http://me:FAKE3c@example.invalid:3128"})
    assert found == [*secret.values(), "FAKE3c"]


@pytest.mark.parametrize(
    "text",
    [
        "step 1: test loss 0.0001, 1234 tokens, postgres",
        "time per token: 12.35ms, tokens/s: 123456.7, ms/token=0.52",
        "Invalid token: expected a string",
        "pass=forward: Use sdpa, eager.",
        "key: torch.Size([1, 2]), key=torch.float32, key.dtype: c10::Half",
        "    model = load(name, token=args.token, password=getpass())",
        "Special tokens: {'eos_token': '</s>', 'unk_token': 'UNK2'}",
    ],
)
def test_a_plain_secret_wrecks_no_words_or_numbers(text):
    assert redact(text, ["1", "test", "1234", "0.0001", "postgres", ""]) == text


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        (f"\x1b[31m{KEY}\x1b[0m", KEY),
        ("GET /x?a=FAKE%2Fb%2Bc%3D", "FAKE/b+c="),
        (f"cut short: FAKE{HEX[:14]}", f"FAKE{HEX}"),
        ("its second line is FAKE0line2", "first1line\nFAKE0line2"),
        ("Namespace(lr=0.1, password='FAKE')", "FAKE"),
        (f"hub_token={KEY},", "one that was never given"),
        (f"  wandb_api_key: {KEY}", "one that was never given"),
        (f"  wandb_api_key ................ {KEY}", KEY),
    ],
)
def test_an_echo_is_hidden(text, secret):
    assert "FAKE" not in redact(text, [secret])


def test_a_log_never_holds_a_secret_however_it_is_split(tmp_path):
    data = f"é {KEY}\n{KEY} 50%\r--api-key sk-FAKE333 \xff and {KEY}".encode() + b"\xff"
    for cut in range(len(data) + 1):
        log = tmp_path / f"{cut}.log"
        writer = LogWriter(log, [KEY])
        writer.write(data[:cut])
        assert b"FAKE" not in log.read_bytes()
        writer.write(data[cut:])
        assert log.read_bytes() == "é <SECRET>\n<SECRET> 50%\r".encode()
        writer.close()
        assert log.read_bytes().endswith("--api-key <API_KEY> \xff and <SECRET>".encode() + b"\xff")


def test_a_log_that_ends_inside_a_secret(tmp_path):
    writer = LogWriter(tmp_path / "log", [KEY])
    writer.write(f"it is {KEY[:-1]}".encode())
    writer.close()
    assert (tmp_path / "log").read_text() == "it is <SECRET>"


def test_a_line_without_an_end_is_passed_on_without_its_secrets(tmp_path):
    writer, data = LogWriter(tmp_path / "log", [KEY]), f"{KEY} . ".encode() * 20_000
    for start in range(0, len(data), 4099):
        writer.write(data[start : start + 4099])
    assert (tmp_path / "log").stat().st_size > len(data) / 2
    writer.close()
    assert (tmp_path / "log").read_text() == "<SECRET> . " * 20_000


def test_writers_share_a_log_that_keeps_both_ends_of_a_flood(tmp_path):
    first, second = LogWriter(tmp_path / "log", []), LogWriter(tmp_path / "log", [])
    first.write(b"start\n")
    for _ in range(100):
        second.write(b"x" * 60_000 + b"\n")
        assert (tmp_path / "log").stat().st_size <= MAX_BYTES
    first.write(b"end\n")
    first.close()
    second.close()
    lines = (tmp_path / "log").read_text().splitlines()
    assert (lines[0], lines[-1]) == ("start", "end")
    assert "[attnbench has cut the middle out of this log]" in lines


@pytest.mark.parametrize(
    "piece", ["token=", "key=" * 30 + " ", "a", "://a:", "--token ", 'key="', "curl ", "eyJ-", "/", "secret={"]
)
def test_no_text_makes_the_search_slow(piece):
    start = time.process_time()
    redact("token " + piece * (60_000 // len(piece)), [KEY])
    assert time.process_time() - start < 1


def script(*words, **config):
    return {"script": {"command": ["python", "train.py", *words]}, "attention": "naive"} | config


def configs_with(secret):
    Path("model.py").touch()
    Path("train.py").touch()
    signed = f"https://example.invalid/x?X-Amz-Date={len(secret)}&X-Amz-Signature={secret}"
    return {
        "command": script(f"--hf_token={secret}"),
        "env": script(env={"WANDB_API_KEY": secret}),
        "vars": script("--password", "{x}", vars={"x": secret}),
        "swept vars": script("--data=https://me:{x}@example.invalid", "{n}", sweep={"vars.x": [secret], "vars.n": [7]}),
        "url": script("--data", signed),
        "model": {"model": {"name": "model.py:build", "args": {"hub": {"token": secret}, "width": 8}}},
        "data": {"model": "model.py:build", "data": {"name": "model.py:batches", "args": {"url": signed}}},
    }


@pytest.mark.parametrize("place", ["command", "env", "vars", "swept vars", "url", "model", "data"])
@pytest.mark.parametrize("secret", [KEY, "swordfish", "90210417"])
def test_a_secret_is_not_saved_and_a_renewed_one_resumes(place, secret, tmp_path):
    first, renewed = planned(configs_with(secret)[place]), planned(configs_with("FAKE0renewed0key")[place])
    assert secret in secrets_of(first.cells[0].config)
    assert [(c.id, c.group, c.baseline) for c in first.cells] == [(c.id, c.group, c.baseline) for c in renewed.cells]
    for cell in first.cells:
        add_trial(cell, 10)
    summarise(first)
    store.save(first, tmp_path)
    assert secret not in (tmp_path / "results.json").read_text()
    assert secret in first.model_dump_json(), "the run itself keeps the real value"
    resumed = RunFolder(tmp_path).resumed(renewed, print)
    assert [(c.config, len(c.trials)) for c in resumed.cells] == [(c.config, 1) for c in renewed.cells]


def test_a_row_that_the_run_added_resumes_with_the_real_value(tmp_path):
    config = configs_with(KEY)["model"]
    stored = planned(config)
    stored.cells += [Cell(**vars(row)) for row in as_is_rows(cells_of(config, device="cuda"), tmp_path)]
    store.save(stored, tmp_path)
    added = RunFolder(tmp_path).resumed(planned(config), print).cells[1].config
    assert (added.attention, added.model.args["hub"]) == ("as_is", {"token": KEY})


def test_cells_that_differ_only_in_a_secret_are_refused():
    with pytest.raises(InputError, match=r"differ only in a secret \(<HF_TOKEN>\)"):
        Experiment({"model": "gpt2"}, ["env.HF_TOKEN=FAKE1a,FAKE2b"])
    assert len(cells_of({"model": "gpt2"}, "env.HF_TOKEN=FAKE1a", "env.MODEL_KEY=gpt2-medium,gpt2-large")) == 2


def test_the_folder_is_not_named_after_a_secret():
    assert script_name(["bash", "-c", f"HF_TOKEN={KEY} python train.py"]) == "train"


@pytest.mark.parametrize(
    "line",
    [
        "run -- train.py --hf_token=§",
        "run -- 'python train.py --password §'",
        "run gpt2 env.HF_TOKEN=§ env.HF_TOKEN=§2",
        "run gpt2 'env.HF_TOKEN=[§'",
        "run vars.x=§ vars.x=§ -- python train.py --password={x}",
        "run gpt2 data.path=https://me:§@example.invalid/x",
        "exec sdpa python train.py hf_token=§",
        "exec sdpa -- train.py --api-key §",
    ],
)
def test_an_error_does_not_quote_a_secret(line, capsys):
    status, said = command(capsys, *shlex.split(line.replace("§", KEY)))
    assert status == 2
    assert placeholders_in(said)
    assert "FAKE" not in said


@pytest.mark.parametrize(
    "line",
    ["run -- python train.py --hf_token=§", "fit gpt2 env.HF_TOKEN=§", "exec as_is -- python train.py --token §"],
)
def test_a_command_that_was_not_filled_in_does_not_start(line, capsys):
    status, said = command(capsys, *line.replace("§", "<HF_TOKEN>").split())
    assert (status, said.startswith("fill in <HF_TOKEN>")) == (2, True)


def test_an_interrupted_run_says_what_to_fill_in(capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("attnbench.cli.commands.run_experiment", interrupt)
    status, said = command(capsys, "run", "vars.x=test", "--out", "run", "--", "python", "train.py", "--password={x}")
    assert status == 130
    assert said == (
        "Interrupted. To go on, first fill in <X_SECRET> (no secret is stored): "
        "attnbench run 'vars.x=<X_SECRET>' --out run -- python train.py '--password={x}'\n"
    )


def test_the_command_of_an_unswapped_winner_goes_through_exec_which_checks_it(tmp_path):
    store.save(timed(lambda config: 20 if config.attention == "as_is" else 10, script(f"--hf_token={KEY}")), tmp_path)
    text = markdown([store.load(tmp_path)])
    assert r"Train as before, first fill in \<HF_TOKEN\> (no secret is stored):" in text
    assert "attnbench exec runs/made-up -- python train.py '--hf_token=<HF_TOKEN>'" in text


def test_exec_finds_the_winner_and_takes_its_secret_from_the_environment(tmp_path, capsys, monkeypatch):
    def speed(config):
        return 20 if (config.attention == "naive") == (config.vars["n"] == 2) else 10

    config = script(f"--hf_token={KEY}", "--n={n}", env={"WANDB_API_KEY": KEY, "A": "b"}, sweep={"vars.n": [1, 2]})
    store.save(timed(speed, config), tmp_path)
    words = ["exec", tmp_path, "--", "python", "train.py", "--hf_token=FAKE0renewed"]
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    status, said = command(capsys, *words, "--n=1")
    assert (status, "export WANDB_API_KEY=" in said) == (2, True)

    started = []
    monkeypatch.setenv("WANDB_API_KEY", "FAKE0exported")
    monkeypatch.setattr(os, "execvpe", lambda *arguments: started.append(arguments))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert "training as it is" in command(capsys, *words, "--n=1")[1]
    _, arguments, env = started[0]
    assert (arguments[2], env["WANDB_API_KEY"], env["A"]) == ("--hf_token=FAKE0renewed", "FAKE0exported", "b")


def test_earlier_results_open_whole_without_their_secrets(tmp_path, capsys):
    file = Path(shutil.copy(EARLIER, tmp_path / "results.json"))
    before, run = json.loads(file.read_text()), attnbench.load(tmp_path)
    shown = [command(capsys, "report", tmp_path, "--format", form) for form in ("md", "csv", "json", "html")]
    shown.append(command(capsys, "compare", tmp_path, tmp_path))
    assert [status for status, _ in shown] == [0] * 5
    everything = "".join([*(text for _, text in shown), repr(run), (tmp_path / "report.html").read_text()])
    assert "FAKE" not in everything
    assert [own for cell in before["cells"] for own in (cell["id"], cell["group"]) if own in everything] == []
    assert [cell.model_dump(mode="json")["trials"][0]["step_ms"] for cell in run.cells] == [
        cell["trials"][0]["step_ms"] for cell in before["cells"]
    ]
    assert len({cell.id for cell in run.cells}) == 4, "two of them differ from the others only in a secret"
    assert "'env.WANDB_API_KEY=<WANDB_API_KEY>'" in run.command
    assert file.read_bytes() == EARLIER.read_bytes()


def test_earlier_results_match_a_new_run_with_other_secrets(tmp_path):
    # Its config was in a folder beside the script's.
    (tmp_path / "configs").mkdir()
    (tmp_path / "code").mkdir()
    words = [
        "python",
        "train.py",
        "--hf_token=other1",
        "--password={x}",
        "https://me:other2@example.invalid/?sig=other3",
    ]
    config = {"script": {"command": words, "directory": "../code"}, "vars": {"x": "other4"}, "attention": "naive"}
    (tmp_path / "configs/run.yaml").write_text(json.dumps(config))
    new = cells_of(tmp_path / "configs/run.yaml", "env.WANDB_API_KEY=other5")
    old = store.load(EARLIER).cells
    assert {(c.id, c.group, c.baseline) for c in new} < {(c.id, c.group, c.baseline) for c in old}


def test_a_recorded_function_does_not_bring_the_scripts_token_along(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", f"--hf_token={KEY}"])
    args = argparse.Namespace(window=3, hf_token=KEY)
    torch.save((lambda: args.window, torch.ones(2)), tmp_path / "call.pt", pickle_module=discreet_pickle)
    assert files_with("FAKE", tmp_path) == []
    function, tensor = torch.load(tmp_path / "call.pt", weights_only=False)
    assert (function(), tensor.tolist()) == (3, [1, 1])


MODEL = """
import os, sys, torch
from attnbench.attention import register

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(256, 16)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids % 256).unflatten(2, (2, 8)).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).square().mean()

def build(token):
    assert token.startswith("FAKE")
    print("built with", token, os.environ["AMBIENT_TOKEN"], flush=True)
    os.write(2, os.environ["WANDB_API_KEY"].encode() + b" from native code\\n")
    return Model()

@register("tells", supports={"causal"})
def tells(q, k, v, plan):
    raise RuntimeError("refused " + os.environ["WANDB_API_KEY"] + " and " + os.environ["AMBIENT_TOKEN"])
"""


def own_model(monkeypatch, secret):
    Path("model.py").write_text(MODEL)
    monkeypatch.setenv("AMBIENT_TOKEN", "FAKE0ambient")
    model = {"name": "model.py:build", "args": {"token": secret}}
    config = {"model": model, "data": {"batch_size": 2, "seq_len": 16}, "env": {"WANDB_API_KEY": "FAKE0env"}}
    return config | {"device": "cpu", "plugins": ["model.py"]}


@pytest.mark.slow
def test_a_model_that_echoes_its_secrets(monkeypatch, capsys):
    config = own_model(monkeypatch, KEY) | {"measure": QUICK}
    run = attnbench.run(config, "attention=naive,tells", out="run")
    assert [cell.status for cell in run.cells] == ["ok", "crashed"]
    assert "refused <SECRET> and <SECRET>" in run.cells[1].reason
    log = Path(f"run/logs/{run.cells[0].id}.log").read_text()
    assert "built with <SECRET> <SECRET>\n<SECRET> from native code\n" in log
    assert files_with("FAKE", "run") == []
    assert "FAKE" not in repr(run) + "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_killed_fit_leaves_no_secret_and_goes_on_with_a_renewed_one(monkeypatch, capsys):
    config = own_model(monkeypatch, KEY) | {"train": {"steps": 400, "checkpoint_every": 5}, "attention": "naive"}
    Path("fit.yaml").write_text(json.dumps(config))
    with subprocess.Popen([sys.executable, "-m", "attnbench", "fit", "fit.yaml", "--out", "fit"]) as process:
        while process.poll() is None and not Path("fit/training/checkpoint.pt").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    time.sleep(0.5)  # for its worker to follow it
    assert files_with("FAKE", "fit") == []
    status, said = command(capsys, "fit", "fit.yaml", "model.args.token=FAKE0renewed", "--out", "fit")
    assert status == 0, said
    assert "FAKE" not in said
    assert "the steps up to" not in said
    assert files_with("FAKE", "fit") == []


@pytest.mark.slow
def test_a_killed_ranking_of_a_script_leaves_no_secret_and_goes_on_with_a_renewed_one(monkeypatch):
    monkeypatch.setenv("AMBIENT_TOKEN", "FAKE0ambient")
    echo = 'echo "$1 $AMBIENT_TOKEN $WANDB_API_KEY" | tee settings.txt; exec "$0" "$2"'
    script = str(Path(__file__).parent / "script/scripts/plain.py")

    def ranking(token):
        keys = ["device=cpu", "attention=as_is", f"env.WANDB_API_KEY={token}env", f"measure={json.dumps(QUICK)}"]
        words = ["sh", "-c", echo, sys.executable, f"--hf_token={token}", script]
        return [sys.executable, "-m", "attnbench", "run", *keys, "--out", "run", "--", *words]

    with subprocess.Popen(ranking("FAKE0first"), stderr=subprocess.PIPE, text=True) as killed:
        assert any("Timing" in line for line in killed.stderr)
        time.sleep(1)
        for process in (*psutil.Process(killed.pid).children(recursive=True), killed):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert files_with("FAKE", ".") == []
    done = subprocess.run(ranking("FAKE0renewed"), capture_output=True, text=True)
    assert (done.returncode, "FAKE" in done.stdout + done.stderr, files_with("FAKE", ".")) == (0, False, [])
    assert "--hf_token=<HF_TOKEN> <SECRET> <SECRET>" in Path("run/logs/script-1.log").read_text()
