"""A Hugging Face hub of private repositories, on this machine's loopback."""

import base64
import contextlib
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import transformers
from huggingface_hub import constants, hf_api
from tokenizers import Tokenizer, models, pre_tokenizers

TOKEN = "hf_onlyThisOneOpensIt"
WORDS = "pad start end the cat sat on a mat and slept"


def save_tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(WORDS.split())}
    vocabulary |= {f"w{number}": number for number in range(len(vocabulary), 48)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="pad"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="pad")
    wrapped.save_pretrained(folder)


def files_of(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.requests, self.downloads = {}, [], []

    def publish(self, name, files, revision="main"):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions[name, revision] = self.revisions[name, commit] = commit, files
        return commit

    def files(self, name):
        return self.revisions[name, "main"][1]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (given := self.headers.get("Authorization")) != f"Bearer {TOKEN}":
            return self.answer({"error": f"{given} may not see it"}, 401)
        if self.command == "POST":
            return self.write(path, body)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/([^/]+))?", path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        asked = listing or download
        if not asked or (asked[1], asked[3] or "main") not in hub.revisions:
            return self.answer({}, 404, X_Error_Code="RevisionNotFound")
        commit, files = hub.revisions[asked[1], asked[3] or "main"]
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if listing and asked[2] == "tree":
            return self.answer(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": digests[name]}
                    for name, data in files.items()
                ]
            )
        if listing:
            siblings = [{"rfilename": name} for name in files]
            return self.answer({"id": asked[1], "sha": commit, "siblings": siblings})
        if asked[4] not in files:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        hub.downloads += [asked[4]] * (self.command == "GET")
        return self.answer(files[asked[4]], ETag=f'"{digests[asked[4]]}"', X_Repo_Commit=commit)

    do_HEAD = do_POST = do_GET

    def write(self, path, body):
        hub = self.server
        if path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            if (name, "main") not in hub.revisions:
                hub.publish(name, {})
            return self.answer({"url": f"{hub.url}/{name}"})
        if "/preupload/" in path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [each | how for each in json.loads(body)["files"]]})
        if found := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            lines = [json.loads(line) for line in body.splitlines()]
            added = [line["value"] for line in lines if line["key"] == "file"]
            files = {each["path"]: base64.b64decode(each["content"]) for each in added}
            commit = hub.publish(found[1], hub.files(found[1]) | files)
            url = f"{hub.url}/{found[1]}/commit/{commit}"
            return self.answer({"commitUrl": url, "commitOid": commit})
        return self.answer({})


@contextlib.contextmanager
def serving(monkeypatch, home):
    """Within the block the client has no saved token, and can connect to this hub alone."""
    hub, connect = Hub(), socket.create_connection

    def connect_to_hub(address, *arguments, **options):
        assert address == hub.server_address, f"{address} is not the test's hub"
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", connect_to_hub)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "default-cache"),
        "HF_TOKEN_PATH": str(home / "no-token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    huggingface_hub.close_session()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
        huggingface_hub.close_session()
