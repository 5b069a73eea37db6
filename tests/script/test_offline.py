"""Real clients run against a server on loopback: once switched off, and once as they are, to show that they write."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from attnbench.results import store
from attnbench.script import offline
from attnbench.script.offline.programs import harmless_part
from tests.script.services import DATA, REAL_RUN, Services

SCRIPTS = Path(__file__).with_name("scripts")
HUB, S3, GCS = "uploads to the Hugging Face hub", "uploads to S3", "uploads to GCS"
# It stands for the .pth file, and so reaches the command's other Pythons too.
SWITCH_OFF = """
from pathlib import Path
from attnbench.script.offline import switch_off

def tell(name):
    with open({told!r}, "a") as file:
        print(name, file=file)

switch_off(Path({scratch!r}), tell)
"""


class Runs:
    def __init__(self, folder, services):
        self.services, self.scratch, self.site = services, folder / "scratch", folder / "site"
        self.told, self.output = folder / "told", folder / "output"
        self.scratch.mkdir()
        self.site.mkdir()
        self.told.touch()
        (self.site / "sitecustomize.py").write_text(SWITCH_OFF.format(told=str(self.told), scratch=str(self.scratch)))
        self.environment = services.environment(folder)

    def switched_off(self, command):
        """Run the command to its end, and return the names that were told."""
        path = os.pathsep.join(filter(None, [str(self.site), os.environ.get("PYTHONPATH")]))
        environment = self.environment | offline.environment(self.scratch, self.environment) | {"PYTHONPATH": path}
        with self.start(command, environment) as process:
            try:
                assert process.wait(120) == 0, self.output.read_text()
            finally:
                process.kill()
        return set(self.told.read_text().splitlines())

    def rank(self, command):
        """Return what the run says that it switched off."""
        keys = ["device=cpu", "attention=as_is", "measure={trials: 1, seconds: 0.02, min_steps: 2}", "--out", "run"]
        with self.start([sys.executable, "-m", "attnbench", "run", *keys, "--", *command], self.environment) as ranking:
            assert ranking.wait() == 0, self.output.read_text()
        return store.load("run").switched_off

    def control(self, command, write, reads_too=False):
        """Run the command as it is, until the server gets a write that matches the pattern."""

        def arrived():
            return any(re.search(write, x) for x in (self.services.requests if reads_too else self.services.writes))

        with self.start(command, self.environment) as process:
            deadline = time.monotonic() + 120
            while not arrived() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
        assert arrived(), (self.services.requests, self.output.read_text())

    def check(self, command, name, write):
        assert self.switched_off(command) == {name}
        assert self.services.writes == []
        printed = self.output.read_text()
        self.control(command, write)
        return printed

    def start(self, command, environment):
        with self.output.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return subprocess.Popen(command, env=environment, start_new_session=True, **streams)


@pytest.fixture
def runs(tmp_path):
    with Services() as services:
        yield Runs(tmp_path, services)
        services.shutdown()


def python(code):
    preamble = f"import os; from pathlib import Path; SERVER = os.environ['SERVER']; DATA = {DATA!r}\n"
    return [sys.executable, "-c", preamble + textwrap.dedent(code)]


def needs(library):
    """Skip a test of a library that is too heavy for the dev extra, unless it is installed."""
    return pytest.mark.skipif(find_spec(library) is None, reason=f"needs {library}")


@pytest.mark.slow
def test_trainer_is_ranked_and_pushes_nothing(runs):
    command = [sys.executable, SCRIPTS / "pushes_to_hub.py", "--save_steps=2"]
    assert (runs.rank(command), runs.services.writes) == ([HUB], [])
    runs.control(command, "POST /api/models/me/tiny-llama/(commit|preupload)/main")


@pytest.mark.slow
def test_lightning_is_ranked_and_logs_nothing_to_mlflow(runs):
    command = [sys.executable, SCRIPTS / "logs_to_mlflow.py", runs.services.url]
    assert (runs.rank(command), runs.services.requests) == (["MLflow"], [])
    runs.control(command, "runs/log-batch")


@pytest.mark.slow
def test_a_loop_is_ranked_and_logs_nothing_to_comet(runs):
    command = [sys.executable, SCRIPTS / "logs_to_comet.py"]
    assert (runs.rank(command), runs.services.writes) == (["Comet"], [])
    runs.control(command, "clientlib/logger/add/run")


@pytest.mark.extended
def test_trainer_goes_on_as_if_it_had_pushed(runs):
    assert runs.switched_off([sys.executable, SCRIPTS / "pushes_to_hub.py", "--steps=6", "--save_steps=2"]) == {HUB}
    assert f"trained 6 steps: {runs.services.url}/me/tiny-llama-final/commit/" in runs.output.read_text()


def test_git_pushes_nothing(runs):
    line = f"git init -q repo && cd repo && git commit -q --allow-empty -m weights; git push {runs.services.url}/x HEAD"
    names = dict.fromkeys(["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"], "me")
    runs.environment |= names
    runs.switched_off(["sh", "-c", f"{line}; true"])
    assert runs.services.requests == []
    runs.control(["sh", "-c", line], "x/info/refs", reads_too=True)


@pytest.mark.slow
def test_no_other_way_to_start_comet_is_online(runs):
    code = """
        import comet_ml
        experiment = comet_ml.start(online=True, experiment_config=comet_ml.ExperimentConfig(disabled=False))
        experiment.log_metric("loss", 1)
        experiment.log_artifact(comet_ml.Artifact("weights", "model"))
        experiment.end()
        comet_ml.ExistingExperiment(previous_experiment="a" * 32).log_metric("loss", 1)
        comet_ml.start(experiment_key="b" * 32).end()
        comet_ml.start(experiment_key="c" * 32, mode="get").end()

        from lightning.pytorch.loggers import CometLogger
        logger = CometLogger(project="tiny", online=True)
        logger.log_hyperparams({"width": 32})
        logger.log_metrics({"loss": 1.0}, step=1)
        logger.finalize("success")
    """
    runs.check(python(code), "Comet", "clientlib/logger/")


def test_comets_import_hook_does_not_hide_a_library_from_ours(runs):
    Path("torch.py").touch()
    code = """
        from attnbench.attention.after_import import after_import
        after_import("torch", lambda torch: print("changed", Path(torch.__file__).name))
        import comet_ml, torch
    """
    runs.switched_off(python(code))
    assert "changed torch.py" in runs.output.read_text()


def test_the_hub_gets_no_write_and_still_serves_downloads(runs):
    code = """
        import huggingface_hub as hub
        assert Path(hub.hf_hub_download("me/old", "real")).read_bytes() == DATA
        Path("out").mkdir(exist_ok=True)
        Path("out/weights.bin").write_bytes(b"new")

        assert hub.create_repo("new", repo_type="dataset").repo_id == "me/new"
        assert hub.repo_info("me/new", repo_type="dataset").id == "me/new"
        assert hub.list_repo_files("me/new", repo_type="dataset") == []
        assert hub.HfFileSystem().glob("datasets/me/new/data/*") == []
        assert not hub.repo_exists("me/other")

        commit = hub.upload_file(path_or_fileobj=b"new", path_in_repo="a", repo_id="me/old", create_pr=True)
        assert (commit.repo_url.repo_id, commit.pr_revision) == ("me/old", "refs/pr/1")
        assert hub.upload_folder(repo_id="me/old", folder_path="out", run_as_future=True).result().oid
        hub.preupload_lfs_files("me/old", [hub.CommitOperationAdd("b", b"new")])
        hub.create_branch("me/old", branch="next")
        hub.create_tag("me/old", tag="v1")
        hub.delete_tag("me/old", tag="v1")
        hub.delete_branch("me/old", branch="next")
        hub.delete_file("real", "me/old")
        hub.super_squash_history("me/old")
        hub.update_repo_settings("me/old", private=False)
        hub.move_repo("me/old", "me/older")
        hub.delete_repo("me/old")
        if hasattr(hub, "create_bucket"):
            assert hub.create_bucket("me/bucket").bucket_id == "me/bucket"
            hub.batch_bucket_files("me/bucket", add=[(b"new", "a")], delete=["b"])
            hub.delete_bucket("me/bucket")
            assert hub.duplicate_repo("me/old", "me/copy").repo_id == "me/copy"
        try:
            hub.create_discussion("me/old", "Results")
        except hub.errors.HfHubHTTPError as error:
            print(error)
    """
    assert "attnbench publishes nothing" in runs.check(python(code), HUB, "POST /api/repos/create")


def test_reads_and_the_scripts_own_server_are_left_alone_and_nothing_is_claimed(runs):
    code = """
        import boto3, huggingface_hub as hub, requests
        from google.cloud import storage
        assert Path(hub.hf_hub_download("me/old", "real")).read_bytes() == DATA
        assert boto3.client("s3").get_object(Bucket="bucket", Key="data/real")["Body"].read() == DATA
        assert storage.Client.create_anonymous_client().bucket("bucket").blob("data/real").download_as_bytes() == DATA
        hub.get_session().post(f"{SERVER}/api/generate").raise_for_status()
        requests.post(f"{SERVER}/api/generate").raise_for_status()
    """
    assert runs.switched_off(python(code)) == set()
    assert runs.services.writes == ["POST /api/generate"] * 2


def test_boto3_changes_nothing_and_reads_back_what_it_wrote(runs):
    code = """
        import boto3, subprocess, sys
        from boto3.s3.transfer import TransferConfig
        s3, large = boto3.client("s3"), os.urandom(11 << 20)
        keys = lambda: [x["Key"] for x in s3.list_objects_v2(Bucket="bucket", Prefix="data/").get("Contents", [])]
        s3.put_object(Bucket="bucket", Key="data/small", Body="new")
        Path("large").write_bytes(large)
        s3.upload_file("large", "bucket", "data/large", Config=TransferConfig(preferred_transfer_client="crt"))
        s3.copy({"Bucket": "bucket", "Key": "data/large"}, "bucket", "data/copy")
        s3.get_waiter("object_exists").wait(Bucket="bucket", Key="data/copy")
        s3.download_file("bucket", "data/copy", "back")
        assert Path("back").read_bytes() == large
        assert keys() == ["data/copy", "data/large", "data/real", "data/small"]

        child = "import boto3; assert boto3.resource('s3').Object('bucket', 'data/small').content_length == 3"
        subprocess.run([sys.executable, "-c", child], check=True)

        boto3.resource("s3").Bucket("bucket").objects.filter(Prefix="data/").delete()
        assert keys() == []
        try:
            s3.get_object(Bucket="bucket", Key="data/real")
        except s3.exceptions.NoSuchKey:
            print("it is gone")
        s3.create_bucket(Bucket="new")
        s3.delete_bucket(Bucket="bucket")
    """
    assert "it is gone" in runs.check(python(code), S3, "PUT /bucket/data/small")


@pytest.mark.parametrize(
    ("opening", "name", "write"),
    [
        ("'s3'", S3, "PUT /bucket/data/small"),
        ("'gs', token='anon', consistency='md5'", GCS, "POST /upload/storage/v1/b/bucket/o"),
    ],
    ids=["s3fs", "gcsfs"],
)
def test_fsspec_changes_nothing_and_reads_back_what_it_wrote(runs, opening, name, write):
    code = f"""
        import fsspec
        fs, large = fsspec.filesystem({opening}), os.urandom(11 << 20)
        assert fs.cat_file("bucket/data/real") == DATA
        fs.pipe_file("bucket/data/small", b"new")
        with fs.open("bucket/data/step-1/unfinished", "wb", block_size=5 << 20) as file:
            file.write(large[: 6 << 20])
            file.write(large[6 << 20 :])
        fs.mv("bucket/data/step-1/unfinished", "bucket/data/step-1/weights")
        assert fs.exists("bucket/data/step-1/weights") and not fs.exists("bucket/data/step-1/unfinished")
        assert sorted(fs.ls("bucket/data")) == ["bucket/data/real", "bucket/data/small", "bucket/data/step-1"]
        assert fs.cat_file("bucket/data/step-1/weights", start=5, end=20) == large[5:20]
        fs.get_file("bucket/data/step-1/weights", "back")
        assert Path("back").read_bytes() == large
        fs.put_file("back", "bucket/data/again")
        assert fs.open("bucket/data/again").read() == large
        fs.rm("bucket/data", recursive=True)
        assert not fs.exists("bucket/data/real") and not fs.exists("bucket/data/small")
    """
    runs.check(python(code), name, write)


def test_gcsfs_does_not_get_the_class_that_writes_over_grpc(runs):
    runs.environment["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "true"
    runs.switched_off(python("import fsspec; print(fsspec.get_filesystem_class('gs').__name__)"))
    assert runs.output.read_text().split() == ["GCSFileSystem"]


def test_googles_client_changes_nothing_and_reads_back_what_it_wrote(runs):
    code = """
        from google.cloud import storage
        from google.cloud.storage import transfer_manager
        client, large = storage.Client.create_anonymous_client(), os.urandom(9 << 20)
        bucket = client.bucket("bucket")
        names = lambda: [blob.name for blob in bucket.list_blobs(prefix="data/")]
        bucket.blob("data/small").upload_from_string("new")
        with bucket.blob("data/stream").open("wb", chunk_size=1 << 20) as file:
            file.write(large)
        Path("large").write_bytes(large)
        transfer_manager.upload_chunks_concurrently("large", bucket.blob("data/large"))
        bucket.rename_blob(bucket.blob("data/large"), "data/renamed")
        bucket.blob("data/both").compose([bucket.blob("data/small"), bucket.blob("data/stream")])
        assert bucket.blob("data/both").download_as_bytes() == b"new" + large
        assert bucket.get_blob("data/renamed").size == len(large)
        assert names() == ["data/both", "data/real", "data/renamed", "data/small", "data/stream"]
        doomed = names()
        with client.batch():
            bucket.delete_blobs(doomed)
        assert names() == [] and not bucket.blob("data/real").exists()
        client.create_bucket("new", project="tiny")
    """
    runs.check(python(code), GCS, "POST /upload/storage/v1/b/bucket/o")


@needs("smart_open")
@pytest.mark.parametrize(("scheme", "name"), [("s3", S3), ("gs", GCS)])
def test_smart_open_changes_nothing(runs, scheme, name):
    code = f"""
        import smart_open
        from google.cloud import storage
        options = {{"client": storage.Client.create_anonymous_client()}} if {scheme == "gs"} else {{}}
        with smart_open.open("{scheme}://bucket/data/new", "w", transport_params=options) as file:
            file.write("new")
        assert smart_open.open("{scheme}://bucket/data/new", transport_params=options).read() == "new"
    """
    runs.check(python(code), name, "(POST|PUT) .*bucket")


@pytest.mark.parametrize(
    ("uri", "name"), [("s3://bucket/data?region=us-east-1&", S3), ("gs://anonymous@bucket/data?", GCS)]
)
def test_pyarrows_own_file_systems_change_nothing(runs, uri, name):
    code = f"""
        import pyarrow, pyarrow.dataset, pyarrow.fs, pyarrow.parquet
        uri = {uri!r} + "scheme=http&endpoint_override=" + SERVER.removeprefix("http://")
        (fs, folder), table = pyarrow.fs.FileSystem.from_uri(uri), pyarrow.table({{"loss": [1.0]}})
        assert fs.get_file_info(f"{{folder}}/real").size == len(DATA)
        pyarrow.parquet.write_table(table, uri)
        pyarrow.dataset.write_dataset(table, "part", filesystem=pyarrow.fs.SubTreeFileSystem(folder, fs), format="csv")
        Path("out").mkdir()
        pyarrow.parquet.write_table(table, "out/table")
        assert pyarrow.parquet.read_table("out/table") == table
        pyarrow.fs.copy_files("out", uri)
        pyarrow.fs.copy_files("out/table", uri)
        fs.create_dir(folder)
        fs.move(f"{{folder}}/real", f"{{folder}}/moved")
        fs.delete_dir(folder)
        pyarrow.fs.LocalFileSystem().delete_dir("out")
        assert not Path("out").exists()
    """
    runs.check(python(code), name, "(POST|PUT) .*bucket")


@pytest.mark.slow
def test_mlflow_logs_locally_and_still_downloads(runs):
    code = f"""
        import mlflow
        mlflow.set_tracking_uri(SERVER)
        mlflow.set_experiment("tiny")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1.5)
            mlflow.log_text("new", "notes.txt")
        client = mlflow.MlflowClient(tracking_uri=SERVER)
        assert client.get_run(run.info.run_id).data.metrics == {{"loss": 1.5}}
        assert mlflow.artifacts.load_text(f"runs:/{{run.info.run_id}}/notes.txt") == "new"
        client.create_registered_model("new")
        assert client.create_model_version("new", run.info.artifact_uri, run.info.run_id).version == 1

        (earlier,) = mlflow.search_runs(experiment_names=["tiny"], output_format="list")
        assert earlier.info.run_id == {REAL_RUN!r}
        assert Path(client.download_artifacts({REAL_RUN!r}, "real", ".")).read_bytes() == DATA
        assert client.get_model_version_download_uri("old", "1").endswith("/real")
        client.create_run(earlier.info.experiment_id)
        mlflow.set_experiment(experiment_id=earlier.info.experiment_id)
        with mlflow.start_run({REAL_RUN!r}):
            mlflow.log_metric("loss", 1.5)
            mlflow.log_text("new", "notes.txt")
        client.delete_run({REAL_RUN!r})
    """
    runs.check(python(code), "MLflow", "runs/create")


TRACKERS = {
    "wandb": ("wandb", "run = wandb.init(mode='online', settings={'mode': 'online'}); run.log({'x': 1}); run.finish()"),
    "swanlab": ("SwanLab", "swanlab.init(project='tiny', mode='cloud'); swanlab.log({'x': 1}); swanlab.finish()"),
    "neptune": (
        "Neptune",
        "run = neptune.init_run(project='me/tiny', mode='async'); run['x'].append(1); run.stop()\n"
        "neptune.init_model(project='me/tiny', key='TINY')['x'] = 1",
    ),
    "neptune_scale": (
        "Neptune",
        "with neptune_scale.Run(project='me/tiny', mode='async') as run: run.log_metrics({'x': 1}, step=1)",
    ),
    "clearml": (
        "ClearML",
        "from clearml.utilities.check_updates import CheckPackageUpdates\n"
        "CheckPackageUpdates._package_version_checked = True\n"  # it has no switch, and would ask another host
        "clearml.Task._report_subprocess_enabled = False\n"  # its fork can hang `close`
        "clearml.Task.set_offline(False); task = clearml.Task.init('tiny', 'run')\n"
        "task.get_logger().report_scalar('x', 'x', 1, 1); task.close()",
    ),
    "trackio": (
        "Trackio",
        "trackio.init('tiny', 'run', space_id='me/board', dataset_id='me/logs'); trackio.log({'x': 1})\n"
        "trackio.finish(); assert trackio.sync('tiny', 'me/board') == 'me/board'",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("library", [pytest.param(library, marks=needs(library)) for library in TRACKERS])
def test_a_tracker_stays_off_although_the_code_asks_for_it(runs, library):
    name, code = TRACKERS[library]
    command = python(f"import {library}\n{code}")
    assert runs.switched_off(command) == {name}
    assert set(runs.services.requests) <= {"GET /api/whoami-v2"}  # Trackio names a run after its user
    runs.services.requests.clear()
    # Most of them give up when the server knows no login, so their first request has to do.
    runs.control(command, "^(?!GET /api/whoami)", reads_too=True)


def test_a_mode_given_by_position_is_replaced_and_a_folder_of_logs_is_no_tracker(runs):
    Path("wandb.py").write_text("def init(project=None, mode=None): return mode")
    Path("swanlab.py").write_text("")
    assert runs.switched_off(python("import swanlab, wandb; assert wandb.init(mode='disabled') == 'disabled'")) == set()
    assert runs.switched_off(python("import wandb; assert wandb.init('tiny', 'online') == 'disabled'")) == {"wandb"}


def test_switching_off_loads_no_library_and_none_of_the_code_for_one(runs):
    code = "import sys; print(*(name for name in sys.modules if name.partition('.')[0] not in sys.stdlib_module_names))"
    bare = subprocess.run(python(code), env=runs.environment, capture_output=True, text=True, check=True).stdout
    runs.switched_off(python(code))
    ours = {"attnbench", "attnbench.attention", "attnbench.attention.after_import", "attnbench.script"}
    assert set(runs.output.read_text().split()) - {*bare.split(), "sitecustomize"} == ours | {offline.__name__}


@pytest.mark.parametrize(
    "command",
    [
        "aws s3 cp out s3://b/out --recursive",
        "aws --profile ls s3 sync out s3://b/out --exclude logs --delete",
        "aws s3 cp s3://b/a s3://b/c --storage-class GLACIER",
        "aws s3 cp out s3://b/out --grants read=a full=b",
        "aws s3 mv out s3://b/out",
        "aws s3 rm s3://b/out",
        "aws s3api put-object --bucket b --key ls --body out",
        "gsutil -m rsync -r out gs://b/out",
        "gsutil cp gs://b/a gs://b/c gs://b/out",
        "gsutil acl ch -u AllUsers:R gs://b/a",
        "gcloud storage cp out gs://b/out --project tiny",
        "gcloud storage buckets delete gs://b",
        "s5cmd --numworkers 8 cp out/* s3://b/out/",
        "hf upload me/tiny out",
        "hf buckets sync out hf://buckets/me/b",
        "huggingface-cli repo create tiny",
    ],
)
def test_a_command_that_changes_a_bucket_or_a_repository_is_held_back(command):
    program, *words = command.split()
    assert harmless_part(program, words) is None


@pytest.mark.parametrize(
    "command",
    [
        "aws s3 cp s3://b/a -",
        "aws s3 cp s3://b/a --recursive --endpoint-url http://127.0.0.1 data",
        "aws s3 sync s3://b/a lr=0.1 --exclude rm",
        "aws s3api get-object --bucket b --key put-object a",
        "aws ec2 create-tags",
        "gsutil -m cp -r gs://b/a gs://b/c .",
        "gsutil cp a b",
        "gcloud compute instances create tiny",
        "gcloud storage ls gs://b",
        "s5cmd cat s3://b/a",
        "hf download me/tiny --local-dir upload",
        "hf cache rm model/me/tiny",
        "hf upload --help",
    ],
)
def test_any_other_command_runs_unchanged(command):
    program, *words = command.split()
    assert harmless_part(program, words) == words


def test_a_launch_script_downloads_but_does_not_upload(runs):
    Path("bin").mkdir()
    for name, code in {"aws": 'echo "$@" >> calls; exit 3', "s5cmd": "cat >> calls"}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{code}\n")
        Path("bin", name).chmod(0o755)
    runs.environment["PATH"] = f"{Path('bin').resolve()}{os.pathsep}{os.defpath}"
    script = """
        set -eo pipefail
        aws s3 mv s3://b/a 'my data' || test $? = 3
        head -c 1000000 /dev/zero | aws s3 cp - s3://b/zeros
        printf 'cp s3://b/a a\\ncp a s3://b/a\\n' | s5cmd run
    """
    assert runs.switched_off(["bash", "-c", script]) == {S3}
    assert Path("calls").read_text().splitlines() == ["s3 cp s3://b/a my data", "cp s3://b/a a"]


def test_the_hubs_own_program_downloads_but_does_not_upload(runs):
    runs.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    script = "hf download me/old real --local-dir data && hf upload me/new data"
    runs.check(["sh", "-c", script], HUB, "POST /api/repos/create")
    assert Path("data/real").read_bytes() == DATA
