import re
import shutil

import pytest
from typer.testing import CliRunner

from manylora.adapters.formats.peft import read_adapter
from manylora.adapters.packing import Packing
from manylora.checkpoint.files import Checkpoint
from manylora.cli import make_app
from manylora.models.registry import read_model
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout
from tests.support.heads import describe_modules, save_with_head, write_json
from tests.support.tiny import save_adapter, save_model
from tests.support.zoo import ACTIVATED, save_special_forms

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("whole"), "qwen2")


@pytest.fixture
def check(whole, tmp_path, monkeypatch):
    """Runs the command on a base that has only its config."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(whole / "config.json", bare)
    return lambda *words: CliRunner().invoke(make_app(), ["check", str(bare), *map(str, words)])


@pytest.mark.parametrize(
    ("form", "holds", "exact"),
    [
        ("dora", "DoRA of rank 8 and scale 1.5", True),
        ("pissa", "unconverted pissa", True),
        ("new tokens", "vocabulary of 303 tokens", True),
        ("own head", "saved weights of lm_head", True),
        ("biases of the targets", "saved biases of v_proj x 2", True),
        ("saved base layers", "if the saved embedding or head was trained", False),
    ],
)
def test_the_cost_is_what_loading_takes_or_a_bound(whole, check, tmp_path, form, holds, exact):
    folder = save_special_forms(tmp_path, whole, [form])[form]
    result = check(folder, "--dtype", "float32")
    assert result.exit_code == 0 and holds in result.output and "Loads  yes\n" in result.output
    model = read_model(whole)
    adapter = read_adapter(str(folder), model, "float32", Checkpoint(whole).module_weight)
    sites = model_sites(model)
    pages = Packing(adapter, sites, page_layout(model, sites, 4)).footprint.pages
    said = [int(number) for number in re.findall(r"(\d+) of the pool's pages", result.output)]
    assert said == [pages] if exact else said[0] < pages < said[1]


def test_what_only_the_weights_can_tell_is_a_condition(whole, check, tmp_path):
    folder = save_adapter(tmp_path / "a", whole, modules_to_save=["mlp"], **ACTIVATED)
    result = check(folder)
    assert result.exit_code == 0 and "in bfloat16" in result.output
    assert "activated by the tokens [7, 8, 9]" in result.output
    assert "yes, unless its saved projections and the base's differ" in result.output


def test_the_kind_comes_first(whole, check, tmp_path):
    classifier = save_with_head(tmp_path / "classifier", whole, "SEQ_CLS")
    write_json(classifier / "config.json", {"id2label": {"0": "ham", "1": "spam"}})
    embedder = save_with_head(tmp_path / "embedder", whole, "FEATURE_EXTRACTION")
    describe_modules(embedder, "Dense", "Normalize")
    for folder, kind in (
        (save_adapter(tmp_path / "chat", whole), "generate"),
        (classifier, "classify: softmax over 'ham', 'spam'"),
        (embedder, "embed: mean pooling, a dense layer to 24 values, normalized"),
    ):
        assert check(folder).output.startswith(f"Kind   {kind}\n")


def test_refusals(whole, check, tmp_path):
    other = save_model(tmp_path / "other", hidden_size=32)
    (save_adapter(tmp_path / "c", whole) / "tokenizer.json").write_text("{")
    for folder, reason in (
        (tmp_path / "c", "tokenizer"),
        (save_adapter(tmp_path / "a", other), "gives 64 outputs"),
        (save_adapter(tmp_path / "b", whole, lora_bias=True, **ACTIVATED), "before its invocation"),
        (tmp_path / "nothing", "neither a folder"),
    ):
        result = check(folder)
        assert result.exit_code == 1 and re.search(f"Loads  no: .*{reason}", result.output)
    assert check(tmp_path / "a", "--dtype", "int4").exit_code == 2
