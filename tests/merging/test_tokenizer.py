"""What the adapter's tokenizer, templates and generation settings do to the result."""

import json

import pytest

from tests.merging.adapters import assert_refused, edit_json
from tests.merging.one_weight import merge, save_files
from tests.support.tokenizer_files import save_tokenizer

pytestmark = pytest.mark.libraries


@pytest.fixture
def files(tmp_path):
    return save_files(tmp_path)


@pytest.mark.parametrize("template", ["in its own file", "in the config", None])
def test_the_tokenizer_behaves_as_the_adapter_s(files, template):
    load = save_tokenizer(
        files.base, eos_token="<old>", chat_template={"default": "old", "tools": "older"}
    )
    (files.base / "special_tokens_map.json").write_text('{"eos_token": "<old>", "pad_token": "?"}')
    (files.base / "added_tokens.json").write_text('{"<stale>": 4}')
    (files.base / "generation_config.json").write_text('{"eos_token_id": 2}')
    save_tokenizer(files.adapter, eos_token="<new>")
    if template == "in its own file":
        (files.adapter / "chat_template.jinja").write_text("new")
    elif template:
        edit_json(files.adapter / "tokenizer_config.json", chat_template="new")
    assert "special_tokens_map.json" in merge(files)
    got, expected = load(files.out), load(files.adapter)
    assert got.eos_token == "<new>"
    assert got.special_tokens_map == expected.special_tokens_map
    assert got.get_vocab() == expected.get_vocab()
    assert got.chat_template == expected.chat_template
    assert json.loads((files.out / "generation_config.json").read_text())["eos_token_id"] == [3, 2]
    assert json.loads((files.out / "config.json").read_text())["eos_token_id"] == 3


def test_a_template_alone_replaces_only_the_templates(files):
    load = save_tokenizer(files.base, eos_token="<old>", chat_template={"default": "a", "b": "c"})
    (files.adapter / "chat_template.jinja").write_text("new")
    merge(files)
    assert (load(files.out).eos_token, load(files.out).chat_template) == ("<old>", "new")


@pytest.mark.parametrize("name", ["chat_template.json", "tokenizer_config.json"])
def test_a_template_alone_in_a_json_file(files, name):
    load = save_tokenizer(files.base, eos_token="<old>", chat_template="old")
    (files.adapter / name).write_text('{"chat_template": "new"}')
    merge(files)
    assert (load(files.out).eos_token, load(files.out).chat_template) == ("<old>", "new")


def generation_config(files):
    return json.loads((files.out / "generation_config.json").read_text())


def test_special_tokens_that_keep_their_text_and_change_their_numbers(files):
    special = {"eos_token": "<old>", "pad_token": "<new>"}
    save_tokenizer(files.base, **special)
    save_tokenizer(files.adapter, ["?", "<old>", "<new>", "hello"], **special)
    (files.base / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    merge(files)
    assert generation_config(files) == {"eos_token_id": [1, 0], "pad_token_id": 2}


def test_a_stop_token_is_followed_to_its_new_number(files):
    save_tokenizer(files.base, eos_token="<old>")
    save_tokenizer(files.adapter, ["?", "<new>", "<old>", "hello"], eos_token="<old>")
    (files.base / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    edit_json(files.base / "config.json", eos_token_id=[2, 3], image_token_index=3)
    merge(files)
    assert generation_config(files) == {"eos_token_id": [2, 1]}
    config = json.loads((files.out / "config.json").read_text())
    assert (config["eos_token_id"], config["image_token_index"]) == ([2, 1], 1)


def test_the_adapter_s_own_stop_tokens_are_not_renumbered(files):
    save_tokenizer(files.base, eos_token="<old>")
    save_tokenizer(files.adapter, ["?", "<tool>", "<old>", "<end>"], eos_token="<end>")
    (files.adapter / "generation_config.json").write_text('{"eos_token_id": [3, 1]}')
    merge(files)
    assert generation_config(files) == {"eos_token_id": [3, 1]}


def test_settings_for_sampling_alone_keep_the_base_s_stop_tokens(files):
    (files.base / "generation_config.json").write_text('{"eos_token_id": [2, 3], "top_k": 5}')
    (files.adapter / "generation_config.json").write_text('{"max_new_tokens": 64}')
    merge(files)
    assert generation_config(files) == {"max_new_tokens": 64, "eos_token_id": [2, 3]}


def test_a_base_that_names_its_stop_token_only_in_the_model_s_config(files):
    edit_json(files.base / "config.json", eos_token_id=2)
    (files.adapter / "generation_config.json").write_text('{"max_new_tokens": 64}')
    merge(files)
    assert generation_config(files) == {"max_new_tokens": 64, "eos_token_id": 2}


@pytest.mark.parametrize(("is_special", "stops"), [(True, [2, 3]), (False, [2])])
def test_a_stop_token_may_be_renamed_but_does_not_become_a_word(files, is_special, stops):
    save_tokenizer(files.base, eos_token="<old>")
    special = {"sep_token": "other"} if is_special else {}
    save_tokenizer(files.adapter, ["?", "hello", "<old>", "other"], eos_token="<old>", **special)
    (files.base / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    merge(files)
    assert generation_config(files) == {"eos_token_id": stops}


def test_a_truncated_generation_config(files):
    (files.adapter / "generation_config.json").write_text('{"eos_token_id": [2,')
    assert_refused(files, "generation_config.json is not valid JSON")


@pytest.mark.parametrize("token", ["<new>", {"content": "<new>", "lstrip": False}], ids=str)
def test_a_map_of_special_tokens_alone(files, token):
    load = save_tokenizer(files.base, eos_token="<old>")
    added = {"2": {"content": "<old>", "special": True}}
    edit_json(files.base / "tokenizer_config.json", added_tokens_decoder=added)
    (files.adapter / "special_tokens_map.json").write_text(json.dumps({"eos_token": token}))
    merge(files)
    assert load(files.out).eos_token == "<new>"


def test_the_adapter_s_generation_config_is_taken_and_its_model_config_is_named(files):
    (files.base / "generation_config.json").write_text('{"eos_token_id": 2}')
    (files.adapter / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    (files.adapter / "config.json").write_text("{}")
    assert "config.json beside the adapter was ignored" in merge(files)
    assert generation_config(files) == {"eos_token_id": [2, 3]}


def test_tokens_that_the_model_has_no_rows_for(files):
    edit_json(files.base / "config.json", vocab_size=4)
    save_tokenizer(files.base, eos_token="<old>")
    save_tokenizer(files.adapter, eos_token="<fifth>")
    assert_refused(files, "no rows for 1 of the adapter's tokenizer, such as <fifth>")


def test_an_end_token_that_no_file_numbers(files):
    save_tokenizer(files.base, eos_token="<old>")
    (files.adapter / "tokenizer_config.json").write_text('{"eos_token": "<unknown>"}')
    assert_refused(files, "'<unknown>' is not in its tokenizer's files")


def save_sentencepiece(folder, text):
    """Returns the tokenizer that transformers makes of it."""
    sentencepiece, transformers = map(pytest.importorskip, ("sentencepiece", "transformers"))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]), model_writer=file, model_type="bpe", vocab_size=20
        )
    return transformers.LlamaTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("base_has_json", [False, True])
@pytest.mark.parametrize("added", [[], ["<tool>"]], ids=str)
def test_the_sentencepiece_model_stays_while_it_fits(files, base_has_json, added):
    tokenizer = save_sentencepiece(files.base, "hello to the whole world")
    if base_has_json:
        tokenizer.save_pretrained(files.base)
    tokenizer.add_tokens(added, special_tokens=True)
    tokenizer.save_pretrained(files.adapter)
    (files.adapter / "tokenizer.model").unlink(missing_ok=True)
    merge(files)
    # llama.cpp's converter lays the config's added tokens over the pieces.
    sentencepiece = pytest.importorskip("sentencepiece")
    pieces = sentencepiece.SentencePieceProcessor(str(files.out / "tokenizer.model"))
    numbers = {pieces.id_to_piece(number): number for number in range(len(pieces))}
    config = json.loads((files.out / "tokenizer_config.json").read_text())
    for number, token in config.get("added_tokens_decoder", {}).items():
        numbers[token["content"]] = int(number)
    assert numbers == tokenizer.get_vocab()
    text = "hello<tool> world</s>"
    assert type(tokenizer).from_pretrained(files.out).encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize("base_has_json", [False, True])
def test_a_sentencepiece_model_of_other_words_is_left_out(files, base_has_json):
    tokenizer = save_sentencepiece(files.base, "hello to the whole world")
    if base_has_json:
        tokenizer.save_pretrained(files.base)
    save_tokenizer(files.adapter)
    assert "tokenizer.model" in merge(files)
    assert not (files.out / "tokenizer.model").exists()


def test_the_base_s_processor_does_not_hide_the_adapter_s_image_settings(files):
    transformers = pytest.importorskip("transformers")
    sections = {"image_processor": {"size": 224}, "patch_size": 14}
    (files.base / "processor_config.json").write_text(json.dumps(sections))
    (files.adapter / "preprocessor_config.json").write_text('{"size": 448}')
    merge(files)
    assert transformers.ImageProcessingMixin.get_image_processor_dict(files.out)[0]["size"] == 448
    assert json.loads((files.out / "processor_config.json").read_text()) == {"patch_size": 14}
