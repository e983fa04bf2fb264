"""A user's file of calibration text: plain, or JSON lines of texts or chats."""

import io
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

Chat = list[dict[str, Any]]

LENGTH = 512
# A longer file is read only so far.
MAX_CHARACTERS = 20_000_000
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Texts are cut into pieces of this many characters, and a chat is cut short at as many, so that no
# one document crowds out the others.
_PIECE = 16 * LENGTH
# A JSON string, whose end may be cut off, or a bracket or comma outside one.
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{},]')
# ShareGPT's names for the speakers.
_ROLES = {"human": "user", "gpt": "assistant"}
_EXPECTED = 'expected a string, or an object with "text", "messages", or "prompt" and "completion"'


class Document(NamedTuple):
    where: str  # for messages
    content: str | Chat


def read_documents(file: Path) -> list[Document]:
    """The file's chats, and its texts in pieces."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS)
            is_cut = bool(stream.read(1))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error.reason}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{file} is not UTF-8 text: it holds null bytes; save it as UTF-8")
    if file.suffix.lower() in _JSON_SUFFIXES or isinstance(_first_line(text), dict):
        records = _records(file, text, is_cut)
        documents = {where: _document(where, record) for where, record in records}
    else:
        documents = {str(file): text.strip()}
    pieces = [
        Document(where, piece) for where, whole in documents.items() for piece in _pieces(whole)
    ]
    if not pieces:
        within = f" that ends within its first {MAX_CHARACTERS:,} characters" * is_cut
        raise ValueError(f"{file} holds no text{within}")
    return pieces


def sample_sequences(
    documents: list[Document], tokenizer: Any, tokens: int, length: int, seed: int
) -> list[list[int]]:
    """Sequences of at most `length` tokens, from documents drawn at random, `tokens` in all."""
    order = list(documents)
    random.Random(seed).shuffle(order)
    first = tokenizer("a")["input_ids"][:1]
    start = first if first == [tokenizer.bos_token_id] else []
    sequences: list[list[int]] = []
    for where, content in order:
        text = _rendered(where, content, tokenizer)[:_PIECE]
        # JSON can spell half of a surrogate pair, as scraped text does, and tokenizers refuse one.
        text = text.encode(errors="replace").decode()
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        ids = ids[len(start) if ids[:1] == start else 0 :][:tokens]
        step = length - len(start)
        sequences += [start + ids[i : i + step] for i in range(0, len(ids), step)]
        tokens -= len(ids)
        if tokens <= 0:
            break
    return sequences


def _pieces(whole: str | Chat) -> list[str | Chat]:
    if not isinstance(whole, str):
        return [whole] if whole else []
    pieces = (whole[i : i + _PIECE] for i in range(0, len(whole), _PIECE))
    return [piece for piece in pieces if piece.strip()]


def _first_line(text: str) -> Any:
    """Its value, if it is JSON."""
    try:
        return json.loads(text.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return None


def _records(file: Path, text: str, is_cut: bool) -> Iterator[tuple[str, Any]]:
    """Of JSON lines, or of one JSON array in a .json file. A record that is cut is left out."""
    has_lines = "\n" in text.strip() and _first_line(text) is not None
    if file.suffix.lower() == ".json" and text.lstrip().startswith("[") and not has_lines:
        array = _whole_items(text) if is_cut else text
        for number, record in enumerate(_parsed(str(file), array), 1):
            yield f"{file}, item {number}", record
        return
    for number, line in enumerate(io.StringIO(text.rpartition("\n")[0] if is_cut else text), 1):
        if line.strip():
            where = f"{file}, line {number}"
            yield where, _parsed(where, line)


def _whole_items(start: str) -> str:
    """Closes the start of a JSON array after its last whole item."""
    depth, end = 0, start.index("[") + 1
    for found in _STRING_OR_MARK.finditer(start):
        depth += (found[0] in ("[", "{")) - (found[0] in ("]", "}"))
        if depth == 1 and found[0] == ",":
            end = found.start()
        elif depth == 0:  # only white space was cut
            return start
    return start[:end] + "]"


def _parsed(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON: {error}") from None


def _document(where: str, record: Any) -> str | Chat:
    match record:
        case {"messages": list(turns)} | {"conversations": list(turns)} | list(turns):
            return [_turn(where, each) for each in turns]
        case str(text) | {"text": str(text)}:
            return text
        case {"prompt": str(prompt), "completion": str(completion)}:
            return prompt + completion
        case {"prompt": list(prompt), "completion": list(completion)}:
            return _document(where, prompt + completion)
    raise ValueError(f"{where} holds no text or chat; {_EXPECTED}")


def _turn(where: str, turn: Any) -> dict[str, Any]:
    match turn:
        case {"role": str(), "content": _} | {"role": str(), "tool_calls": _}:
            return dict(turn)
        case {"from": str(speaker), "value": str(content)}:
            return {"role": _ROLES.get(speaker, speaker), "content": content}
    raise ValueError(f'{where} has a message without "role" and "content"')


def _rendered(where: str, document: str | Chat, tokenizer: Any) -> str:
    if isinstance(document, str):
        return document
    if tokenizer.chat_template is None:
        raise ValueError(f"{where} is a chat, and the model has no chat template; expected text")
    try:
        text: str = tokenizer.apply_chat_template(document, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise ValueError(f"{where} does not fit the model's chat template: {error}") from None
    return text
