import jsonschema
import pytest
import yaml

from attnbench.config.docs import json_schema, keys_page
from attnbench.config.overrides import SHIPPED
from tests.helpers import ROOT


@pytest.mark.parametrize("path", [*SHIPPED.rglob("*.yaml"), *ROOT.glob("examples/*.yaml")], ids=lambda path: path.stem)
def test_the_schema_accepts_our_configs(path):
    jsonschema.validate(yaml.safe_load(path.read_text(encoding="utf-8")), json_schema())


@pytest.mark.parametrize("config", [{"modle": "gpt2"}, {"data": {"seqlen": 8}}, {"model": {"name": "t5", "layer": 2}}])
def test_the_schema_finds_a_misspelt_key(config):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(config, json_schema())


def test_the_page_of_keys_is_current():
    page = (ROOT / "docs/config-keys.md").read_text(encoding="utf-8")
    assert page.strip() == keys_page().strip(), "run: attnbench schema --format md > docs/config-keys.md"
