import pytest

from attnbench.changes.model import MODEL


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_model_is_left():
    yield
    with MODEL.finding():
        pass
