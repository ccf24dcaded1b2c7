"""Training files as people save them."""

import types

import pytest
from mlx_lm.tuner import datasets

from mlxkernels.lm.training.command import fine_tuning
from mlxkernels.lm.training.data_files import BadData

LINES = ['{"text": "Où est mon café?"}', '{"text": "One\u2028line"}']


def read(folder, content):
    (folder / "train.jsonl").write_bytes(content)
    with fine_tuning(pack=False):
        train, valid, _ = datasets.load_local_dataset(folder, None, types.SimpleNamespace())
    assert not valid
    return [train[i]["text"] for i in range(len(train))]


@pytest.mark.parametrize(
    ("start", "between", "end"),
    [("", "\n", ""), ("\ufeff", "\r\n", "\r\n"), ("\n", "\n \n", "\n\n")],
)
def test_marks_and_blank_lines_change_nothing(tmp_path, start, between, end):
    content = (start + between.join(LINES) + end).encode()
    assert read(tmp_path, content) == ["Où est mon café?", "One\u2028line"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES[0].encode("utf-16"), "train.jsonl is not UTF-8"),
        (f"{LINES[0]}\n\n{{'text': 1}}".encode(), "line 3 of .*train.jsonl is not JSON"),
        (f"[{LINES[0]}]".encode(), "line 1 of .* is not a JSON object"),
        (f'{LINES[0]}\n{{"txt": "x"}}'.encode(), "line 2 of .* has no 'text'"),
        (b'{"question": "x"}', "line 1 of .* has 'question'; expected 'prompt' and 'completion'"),
        (b'{"prompt": "x"}', "line 1 of .* has no 'completion'"),
        (b'{"text": ""}', "line 1 of .* has no 'text'"),
        (b'{"prompt": "1 + 1", "completion": 2}', "line 1 of .* 'completion' that is not text"),
        (b'{"messages": [{"role": "user", "text": "x"}]}', "line 1 of .* each with its 'content'"),
    ],
)
def test_other_files_get_a_message_with_the_cause(tmp_path, content, message):
    with pytest.raises(BadData, match=message):
        read(tmp_path, content)


def test_fields_that_the_settings_rename_are_checked_by_those_names(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"q": "x", "a": "y"}\n{"q": "x"}')
    settings = types.SimpleNamespace(prompt_feature="q", completion_feature="a")
    with fine_tuning(pack=False), pytest.raises(BadData, match=r"line 2 of .* has no 'a'"):
        datasets.load_local_dataset(tmp_path, None, settings)
