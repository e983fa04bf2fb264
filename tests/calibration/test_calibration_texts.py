"""The file of `--calibration-data`."""

import json

import pytest
import torch

from narrowgemm.calibration import texts
from narrowgemm.calibration.batches import batches_of

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "é"}]
SHAREGPT = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "é"}]


class Characters:
    """A tokenizer whose start token is 1."""

    bos_token_id, chat_template = 1, "given"

    def __call__(self, text, add_special_tokens=True, verbose=True):
        return {"input_ids": [1] * add_special_tokens + list(map(ord, text))}

    def apply_chat_template(self, chat, tokenize):
        return "\1" + "".join(turn["role"][0] + turn["content"] for turn in chat)


def contents(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return [each.content for each in texts.read_documents(tmp_path / name)]


@pytest.mark.parametrize("name", ["data.jsonl", "DATA.JSON", "data"])
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff\r\n", "\r\n\r\n")])
def test_json_lines_of_each_kind(tmp_path, name, start, newline):
    records = [
        {"text": "x\u2028y", "id": 3},
        "z",
        {"prompt": "p", "completion": "c"},
        {"text": " "},
    ]
    records += [{"messages": CHAT}, CHAT, {"conversations": SHAREGPT}]
    records += [{"prompt": CHAT[:1], "completion": CHAT[1:]}]
    data = start + "".join(json.dumps(each, ensure_ascii=False) + newline for each in records)
    assert contents(tmp_path, name, data.encode()) == ["x\u2028y", "z", "pc", *[CHAT] * 4]


def test_a_json_array_and_plain_text(tmp_path):
    array = json.dumps([{"text": "x"}, {"messages": CHAT}], indent=2).encode()
    assert contents(tmp_path, "data.json", array) == ["x", CHAT]
    assert contents(tmp_path, "data.txt", "\ufeff{é\r\nb\r\n\r\n".encode()) == ["{é\nb"]


def test_a_long_file_is_read_up_to_a_whole_line(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MAX_CHARACTERS", 10)
    assert contents(tmp_path, "data.jsonl", b'"a"\n"b"\n"cdefgh"\n') == ["a", "b"]
    with pytest.raises(ValueError, match="no text that ends within its first 10 characters"):
        contents(tmp_path, "data.jsonl", b'"abcdefghijkl"\n')


@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_array_is_read_up_to_a_whole_item(tmp_path, monkeypatch, indent):
    records = ['a\\",[', {"text": "}],"}, {"messages": CHAT}]
    data = json.dumps(records, indent=indent) + "\n\n"
    found = []
    for limit in range(data.index("{"), len(data)):
        monkeypatch.setattr(texts, "MAX_CHARACTERS", limit)
        if (each := contents(tmp_path, "data.json", data.encode())) not in found:
            found.append(each)
    assert found == [['a\\",[', "}],", CHAT][:count] for count in (1, 2, 3)]


def test_lines_of_chats_in_a_json_file(tmp_path):
    assert contents(tmp_path, "data.json", f"{json.dumps(CHAT)}\n".encode() * 2) == [CHAT] * 2


def test_half_of_a_surrogate_pair_does_not_reach_the_tokenizer():
    documents = [texts.Document("", json.loads(r'"a\ud83db"'))]
    assert texts.sample_sequences(documents, Characters(), 9, 9, seed=0) == [[1, *b"a?b"]]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "a.txt holds no text"),
        ("a.jsonl", b'\n{"messages": []}\n', "a.jsonl holds no text"),
        ("a.txt", b"caf\xe9 au lait", "a.txt is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt is not UTF-8"),
        ("a.jsonl", b'"a"\n\n{"text": \n', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "a.jsonl, line 1 holds no text or chat"),
        ("a.jsonl", b'{"messages": ["a"]}', "a.jsonl, line 1 has a message without"),
    ],
)
def test_a_fault_names_its_place(tmp_path, name, data, message):
    with pytest.raises(ValueError, match=message):
        contents(tmp_path, name, data)


def test_each_sequence_has_one_start_token():
    documents = [texts.Document("here", "bcdefg"), texts.Document("there", CHAT)]
    sequences = texts.sample_sequences(documents, Characters(), 100, 5, seed=0)
    assert sorted("".join(map(chr, each)) for each in sequences) == ["\1bcde", "\1fg", "\1uaaé"]
    plain = Characters()
    plain.chat_template = None
    with pytest.raises(ValueError, match="there is a chat, and the model has no chat template"):
        texts.sample_sequences(documents, plain, 100, 5, seed=0)


def test_the_seed_draws_from_the_whole_file():
    documents = [texts.Document("", chr(100 + number) * 4) for number in range(100)]
    first, again, other = [
        texts.sample_sequences(documents, Characters(), 22, 8, seed) for seed in (0, 0, 1)
    ]
    assert first == again != other
    assert [len(each) - 1 for each in first] == [4] * 5 + [2]
    assert max(each[1] for each in first) > 120


def test_shorter_sequences_are_padded_and_masked():
    (batch,) = batches_of([[4], [5, 6, 7]], torch.device("cpu"))
    assert batch["input_ids"].tolist() == [[5, 6, 7], [4, 4, 4]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
