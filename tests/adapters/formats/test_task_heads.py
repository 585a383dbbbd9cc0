"""What is read of a classifier's or an embedding's folder, what is refused, and the digest."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.adapters.canonical import decode, encode
from manylora.adapters.formats.peft import read_adapter
from manylora.models.registry import read_model
from manylora.spec.errors import AdapterError
from manylora.spec.pooling import NO_PAD_TOKEN, TaskHead
from tests.support.heads import describe_modules, save_with_head, write_json
from tests.support.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SCORE = "base_model.model.score.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    base = save_model(folder / "base")
    model = read_model(base)
    return SimpleNamespace(
        classifier=save_with_head(folder / "classifier", base, "SEQ_CLS", 3),
        embedder=save_with_head(folder / "embedder", base, "FEATURE_EXTRACTION"),
        read=lambda source: read_adapter(str(source), model, "bfloat16", lambda *_: None),
    )


@pytest.fixture
def classifier(saved, tmp_path):
    return shutil.copytree(saved.classifier, tmp_path / "classifier")


@pytest.fixture
def embedder(saved, tmp_path):
    return shutil.copytree(saved.embedder, tmp_path / "embedder")


def change_config(folder, **fields):
    write_json(folder / CONFIG, json.loads((folder / CONFIG).read_text()) | fields)


def change_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({key: each for key, each in tensors.items() if each is not None}, folder / WEIGHTS)


def test_the_matrix_stays_float32_and_reaches_the_engine(saved):
    adapter = saved.read(saved.classifier)
    assert adapter.task_head.labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    assert not adapter.has_extras
    assert torch.equal(
        decode(encode(adapter)).task_matrix, load_file(saved.classifier / WEIGHTS)[SCORE]
    )


def test_every_part_of_a_head_is_in_the_digest(saved, classifier):
    digests = [saved.read(saved.classifier).digest]
    assert saved.read(classifier).digest == digests[0]
    for change in (
        lambda: change_tensors(classifier, {SCORE: torch.ones(3, 64)}),
        lambda: change_tensors(classifier, {"base_model.model.score.bias": torch.ones(3)}),
        lambda: change_config(classifier, id2label={"0": "a", "1": "b", "2": "c"}),
        lambda: change_config(classifier, pad_token_id=5),
        lambda: change_config(classifier, task_type="TOKEN_CLS"),
        lambda: change_config(classifier, lora_alpha=3),
    ):
        change()
        digests.append(saved.read(classifier).digest)
    assert len(set(digests)) == len(digests)


def test_an_embedder_without_a_head_of_its_own_keeps_its_lora_s_digest(saved, embedder):
    adapter = saved.read(embedder)
    assert adapter.task_head == TaskHead()
    tensors = load_file(embedder / WEIGHTS)
    renamed = {key.replace(".layers.", ".model.layers."): each for key, each in tensors.items()}
    save_file(renamed, embedder / WEIGHTS)
    change_config(embedder, task_type="CAUSAL_LM")
    assert saved.read(embedder).digest == adapter.digest
    change_config(embedder, task_type="FEATURE_EXTRACTION")
    describe_modules(embedder)
    assert saved.read(embedder).digest != adapter.digest


def test_a_model_config_beside_it_gives_labels_activation_and_pad_token(saved, classifier):
    fields = {
        "id2label": {"2": "ü", "0": "a", "1": "b"},
        "problem_type": "multi_label_classification",
        "pad_token_id": None,
    }
    (classifier / "config.json").write_text(json.dumps(fields), "utf-8-sig")
    head = saved.read(classifier).task_head
    assert (head.labels, head.activation) == (("a", "b", "ü"), "sigmoid")
    assert head.pad_token == NO_PAD_TOKEN


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {SCORE: None}, "no score.weight"),
        ({}, {SCORE: torch.ones(3, 32)}, "takes 32 inputs, but this model's hidden size is 64"),
        ({}, {SCORE: torch.ones(64)}, "no matrix"),
        ({}, {SCORE: torch.full((3, 64), torch.nan)}, "weight holds NaN"),
        ({}, {"score.bias": torch.ones(2)}, "bias is not a vector of 3"),
        ({}, {"score.lora_A.weight": torch.ones(8, 64)}, "LoRA on the head"),
        ({}, {"classifier.weight": torch.ones(3, 64)}, "name one tensor"),
        ({"task_type": "CAUSAL_LM"}, {}, "is a classifier's head, but task_type"),
        ({"task_type": "FEATURE_EXTRACTION"}, {}, "is a classifier's head, but task_type"),
        ({"task_type": "QUESTION_ANS"}, {}, "QUESTION_ANS"),
        ({"id2label": {"0": "a", "1": "b"}}, {}, "2 labels, but its head has 3 outputs"),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, {}, "count up from 0"),
        ({"id2label": {"0": "\ud800", "1": "b", "2": "c"}}, {}, "wrong value"),
        ({"problem_type": "ranking"}, {}, "wrong value.*problem_type"),
    ],
)
def test_refused_classifiers(saved, classifier, config, tensors, message):
    change_config(classifier, **config)
    change_tensors(classifier, tensors)
    with pytest.raises(AdapterError, match=message):
        saved.read(classifier)


def test_an_embedder_that_does_not_say_so_is_told_to(saved, embedder):
    change_config(embedder, task_type=None)
    with pytest.raises(AdapterError, match="set task_type to FEATURE_EXTRACTION"):
        saved.read(embedder)


def test_the_older_form_of_sentence_transformers_files(saved, embedder):
    describe_modules(
        embedder,
        "Normalize",
        pooling={"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True},
        transformer={"max_seq_length": 77, "do_lower_case": False},
    )
    head = saved.read(embedder).task_head
    assert (head.pooling, head.normalize, head.max_tokens) == ("lasttoken", True, 77)


@pytest.mark.parametrize(
    ("modules", "files", "message"),
    [
        (["LayerNorm"], {}, "lists 'sentence_transformers.models.LayerNorm'"),
        (["Dense", "Dense"], {}, "lists Transformer, Pooling, Dense, Dense"),
        (["Normalize", "Dense"], {}, "in this order"),
        ([], {"pooling": {"pooling_mode": ["mean", "max"]}}, r"modes \['mean', 'max'\]"),
        ([], {"transformer": {"do_lower_case": True}}, "sets 'do_lower_case'"),
        ([], {"transformer": {"transformer_task": "fill-mask"}}, "'fill-mask'"),
        ([], {"model": {"default_prompt_name": "query"}}, "has no prompt 'query'"),
        ([], {"model": {"prompts": {"query": "\ud800"}}}, "wrong value"),
        ([], {"model": {"similarity_fn_name": "maxsim"}}, "wrong value.*similarity_fn_name"),
        (["Dense"], {"dense": {"activation_function": "torch.nn.GELU"}}, "'torch.nn.GELU'"),
        (["Dense"], {"dense": {"use_residual": True}}, "use_residual"),
        (["Dense"], {"dense": {"module_input_name": "token_embeddings"}}, "'token_embeddings'"),
        (["Dense"], {"dense": {"bias": False}}, "must hold just"),
    ],
)
def test_modules_that_are_not_served_are_named(saved, embedder, modules, files, message):
    describe_modules(embedder, *modules, **files)
    with pytest.raises(AdapterError, match=message):
        saved.read(embedder)


@pytest.mark.parametrize("name", ["1_Pooling/config.json", "2_Dense/model.safetensors"])
def test_a_listed_module_without_its_files_is_no_default(saved, embedder, name):
    describe_modules(embedder, "Dense")
    (embedder / name).unlink()
    with pytest.raises(AdapterError, match=name.partition("/")[0]):
        saved.read(embedder)


def test_a_module_s_path_cannot_leave_the_folder(saved, embedder):
    describe_modules(embedder)
    modules = json.loads((embedder / "modules.json").read_text())
    modules[1]["path"] = "../embedder/1_Pooling"
    write_json(embedder / "modules.json", modules)
    with pytest.raises(AdapterError, match="Move its files to '1_Pooling'"):
        saved.read(embedder)
