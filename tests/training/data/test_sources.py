"""Which files a folder, a data set and a name on the hub stand for."""

import json
import os
import re
import subprocess
import sys

import pyarrow.feather
import pytest

from tests.support import loopback_hub
from tests.support.corpora import BYTES, chat, said, texts, write
from xtrain_jax.training import DataSource, load_corpus

CARD = """---
configs:
- config_name: en
  default: true
  data_files: [{split: train, path: "en/a*"}, {split: test, path: "en/b*"}]
- config_name: fr
  data_files: [{split: train_sft, path: "fr/a*"}, {split: extra, path: "fr/b*"}]
---
A card.
"""


def contents(names):
    """Each file holds its own name."""
    return {name: json.dumps({"text": name}) if ".json" in name else name for name in names.split()}


CARDED = contents("en/a.jsonl en/b.jsonl fr/a.jsonl fr/b.jsonl") | {"README.md": CARD}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def corpus(*sources, **options):
    return load_corpus(sources, BYTES, seq_len=4, cache=".cache", **options)


def read(corpus, pool=None):
    return " ".join(map(str.strip, texts(corpus, pool)))


@pytest.mark.parametrize(
    ("names", "want"),
    [
        (
            "b.txt a.md sub/c.txt .hidden.txt .git/d.txt a.png run/run.json run/metrics.jsonl",
            "a.md b.txt sub/c.txt",
        ),
        ("README.md testing.md training.md", "README.md testing.md training.md"),
        ("a.txt b.txt c.txt package.json training-a-dog.txt", "a.txt b.txt c.txt training-a-dog.txt"),
        ("a.md b.md c.md test.jsonl", "a.md b.md c.md"),
        ("a.txt b.jsonl", "a.txt b.jsonl"),
        ("train/a.md test/b.md", "train/a.md"),
        ("Train.json Test.json", "Train.json"),
        ("README.md LICENSE.txt data.json dataset_infos.json", "data.json"),
        ("README.md train.json test.json all.json", "train.json"),
        ("data.jsonl dev.jsonl contest.jsonl", "contest.jsonl data.jsonl"),
        ("train/a.json train/test.json Validation/a.json", "train/a.json"),
        ("data/train-00000-of-00001.json data/test-00000-of-00001.json", "data/train-00000-of-00001.json"),
        ("README.md wiki.train.txt wiki.valid.txt wiki.test.txt", "wiki.train.txt"),
    ],
)
def test_a_folder_gives_its_documents_or_its_training_split(tmp_path, names, want):
    write(tmp_path / "set", contents(names))
    assert read(corpus("set")) == want


def test_a_folder_is_never_read_as_its_readme_alone(tmp_path):
    write(tmp_path / "set", contents("README.md LICENSE.txt data.zip"))
    with pytest.raises(ValueError, match=r"set has no file that ends in .* other than a README"):
        corpus("set")


def test_a_file_that_a_card_puts_in_two_splits_is_not_trained_on(tmp_path):
    write(tmp_path / "set", CARDED | {"README.md": CARD.replace('"en/a*"', '"en/*"')})
    assert read(corpus("set")) == "en/a.jsonl"


def test_the_run_says_what_it_read_and_what_it_passed_over(tmp_path):
    write(tmp_path / "set", contents("README.md a.png train_1.json train_2.json val.json"))
    assert said(corpus("set", eval_data=["set"])).splitlines()[:4] == [
        "Data: set (train split), 2 files, 24 tokens in 2 documents, 0.167 epochs",
        "  Passed over README.md: about the data set.",
        "  Passed over a.png: of no known format.",
        "  Passed over val.json: the validation split.",
    ]


def test_splits_are_chosen_for_training_and_for_evaluation(tmp_path):
    write(tmp_path / "set", contents("train_gen.json train_sft.json val.json test.json"))
    for source, want in (("set", "val.json"), ("set::split=test", "test.json")):
        both = corpus("set", split="train_sft", eval_data=[source])
        assert (read(both), read(both, both.evaluation[0])) == ("train_sft.json", want)
    with pytest.raises(ValueError, match="The test split of set is never trained on"):
        corpus("set", split="test")
    with pytest.raises(ValueError, match="set has no split other"):
        corpus("set", split="other")


def test_a_card_declares_configurations_and_splits(tmp_path):
    write(tmp_path / "set", CARDED)
    both = corpus("set", eval_data=["set"])
    assert (read(both), read(both, both.evaluation[0])) == ("en/a.jsonl", "en/b.jsonl")
    assert read(corpus("set", subset="fr")) == "fr/a.jsonl"
    assert read(corpus(DataSource("set", subset="fr", split="extra"))) == "fr/b.jsonl"
    with pytest.raises(ValueError, match=r"'de' not found. Available: \['en', 'fr'\]"):
        corpus("set", subset="de")


def test_a_data_set_that_was_saved_to_disk_gives_its_training_split():
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("set")
    assert read(corpus("set")) == read(corpus("set/train")) == "train"


def test_a_file_is_read_once_by_any_name_and_never_if_it_is_for_evaluation(tmp_path):
    write(tmp_path, {"set/a.txt": "a" * 300, "set/b.txt": "a" * 299 + "b", "copy.txt": "a" * 300})
    os.symlink("set/a.txt", "link.txt")
    once = corpus("set", "set/a.txt", "./link.txt", "copy.txt", "set")
    assert once.digest == corpus("set").digest and once.documents == 2
    assert "Passed over copy.txt: the same as a file that is read." in said(once)
    assert read(corpus("set", eval_data=["copy.txt"])) == "a" * 299 + "b"
    with pytest.raises(ValueError, match="has only files of --eval-data"):
        corpus("link.txt", eval_data=["copy.txt"])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("a.txt", dict(field="body"), "--field applies to nothing in a.txt"),
        ("chats.jsonl", dict(field="body"), "--field applies to nothing in chats.jsonl"),
        ("a.txt::field=body", {}, "--field applies to nothing in a.txt"),
        ("a.txt", dict(split="train"), "--split applies to nothing"),
        (".", dict(subset="en"), "--subset applies to nothing"),
        ("a.txt", dict(token_dtype="uint16"), "--token-dtype applies to nothing"),
        ("a.bin", dict(token_dtype="uint8", encoding="latin-1"), "--encoding applies to nothing"),
        ("a.bin", dict(token_dtype="uint16"), "is no whole number of uint16 tokens"),
        ("a.txt", dict(chat_template="plain"), "--chat-template applies to nothing"),
        ("a.txt", dict(template_options={"tools": []}), "--template-option applies to nothing"),
        ("a.txt", dict(delimiter=";"), "--delimiter applies to nothing"),
        ("a.txt::delimiter=tab", {}, "must be one character"),
        ("a.txt::wieght=2", {}, "has the option 'wieght=2'"),
        ("a.txt::weight=0", {}, "must be a number above 0"),
        ("a.txt::weight=much", {}, "must be a number above 0"),
        ("a.txt", dict(eval_data=["chats.jsonl::weight=2"]), "A weight is for a source to train on"),
        ("data/missing.jsonl", {}, "cannot read data/missing.jsonl: No such file"),
    ],
)
def test_an_option_that_applies_to_nothing_is_refused(tmp_path, source, options, message):
    write(tmp_path, {"a.txt": "text", "chats.jsonl": [chat("a", "b")], "a.bin": b"abc"})
    with pytest.raises(ValueError, match=message):
        load_corpus([source], BYTES, seq_len=32, cache=".cache", **options)


CLIENT = """
import sys
from tests.support.corpora import BYTES, texts
from xtrain_jax.training import load_corpus

def only_loopback(event, arguments):
    assert event != "socket.getaddrinfo" or arguments[0] == "127.0.0.1", arguments

sys.addaudithook(only_loopback)
load_corpus([], BYTES, seq_len=4, cache="cache")
assert not {"datasets", "pyarrow", "huggingface_hub"} & set(sys.modules)
for source in sys.argv[1:]:
    try:
        print(*texts(load_corpus([source], BYTES, seq_len=4, cache="cache")))
    except ValueError as error:
        print(str(error)[:60])
"""


@pytest.mark.slow
def test_a_data_set_on_the_hub_is_fetched_by_split_and_is_then_there_offline(tmp_path, pytestconfig):
    sets = {"owner/carded": CARDED, "owner/bare": contents("train.jsonl test.jsonl")}
    sets = {name: {path: text.encode() for path, text in files.items()} for name, files in sets.items()}
    sources = ["owner/carded", "owner/carded@main::subset=fr::split=extra", "owner/bare", "owner/absent"]
    want = [
        "en/a.jsonl",
        "fr/b.jsonl",
        "train.jsonl",
        "There is no file or folder owner/absent, and the Hugging Fac",
    ]
    with loopback_hub.serving(sets) as server:
        settings = dict(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=str(tmp_path / "home"))
        settings |= dict(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")
        environment = {name: x for name, x in os.environ.items() if not re.match(r"(?i)hf_|\w+_proxy", name)}
        environment |= settings | {"PYTHONPATH": str(pytestconfig.rootpath)}
        for offline in ({}, {"HF_HUB_OFFLINE": "1"}):
            command = [sys.executable, "-c", CLIENT, *sources]
            assert subprocess.check_output(command, env=environment | offline, text=True).splitlines() == want
    assert set(server.downloads) - {"README.md"} == set(want[:3])


def test_what_the_datasets_library_leaves_beside_a_saved_data_set_is_not_read(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk("set")
    datasets.load_from_disk("set").map(lambda row: {"text": row["text"].upper()})
    assert len(list(tmp_path.glob("set/cache-*"))) == 1
    assert read(corpus("set")) == "a b"


@pytest.mark.parametrize("name", ["{}/data-00000-of-00001.arrow", "data/{}-00000-of-00001.arrow"])
def test_saved_splits_keep_their_whole_names(tmp_path, name):
    for split in ("train_sft", "train_gen", "holdout"):
        (path := tmp_path / "set" / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.feather.write_feather(pyarrow.table({"text": [split]}), path)
    with pytest.raises(ValueError, match="has several splits"):
        corpus("set")
    both = corpus("set", split="train_sft", eval_data=["set::split=holdout"])
    assert (read(both), read(both, both.evaluation[0])) == ("train_sft", "holdout")


def test_naming_a_field_neither_repeats_a_file_nor_trains_on_one_for_evaluation(tmp_path):
    write(tmp_path, {"a.jsonl": [{"text": "a", "title": "A"}], "b.txt": "b"})
    assert read(corpus("a.jsonl", "a.jsonl::field=text", "a.jsonl::field=title")) == "a A"
    assert read(corpus("a.jsonl", "b.txt", eval_data=["a.jsonl::field=title"])) == "b"


def test_a_saved_split_that_is_named_itself_is_reported_by_its_name(tmp_path):
    write(tmp_path, contents("set/dataset_dict.json set/train/a.jsonl set/test/a.jsonl"))
    assert "Evaluation: set/test (test split)" in said(corpus("set/train", eval_data=["set/test"]))


@pytest.mark.parametrize("names", ["d/train-0.jsonl d/test-0.jsonl", "d/train/a.txt d/val/a.txt"])
def test_a_pattern_that_names_every_split_trains_on_the_training_split_alone(tmp_path, names):
    write(tmp_path, contents(names))
    train, other = names.split()
    both = corpus(other, train)
    assert read(both) == train and re.search("Passed over .*: the (test|validation) split", said(both))
    assert read(corpus(other)) == other
    assert corpus(train, f"{other}::weight=1").documents == 2
