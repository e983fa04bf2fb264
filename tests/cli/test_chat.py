"""`narrowgemm chat`."""

import io
import re
import sys

import pytest
import transformers
from adapter_support import adapted
from checkpoint_support import tiny_model
from tokenizers import Tokenizer, decoders, models
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.cli import chat
from narrowgemm.cli.app import app
from narrowgemm.integrations.transformers.conversation import Conversation

END, TURN, VOCABULARY = 256, 257, 258
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}<turn>{% endif %}"
)


def byte_tokenizer(template=TEMPLATE):
    tokens = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<end>": END, "<turn>": TURN}
    tokenizer = Tokenizer(models.BPE(tokens, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", bos_token="<turn>", chat_template=template
    )


def reciting(text, **changes):
    """A model that follows the start of its turn with `text`, in which no byte may repeat."""
    model = tiny_model(
        "llama", vocab_size=VOCABULARY, num_hidden_layers=1, tie_word_embeddings=False, **changes
    ).requires_grad_(False)
    for tensor in (*model.model.layers.parameters(), model.lm_head.weight):
        tensor.zero_()
    tokens, table = [TURN, *text.encode(), END], model.model.embed_tokens.weight
    model.lm_head.weight[tokens[1:]] = 10 * table[tokens[:-1]]
    return model


def saved(model, folder, template=TEMPLATE):
    ng.quantize_model(model)
    ng.save_pretrained(model, folder)
    byte_tokenizer(template).save_pretrained(folder)
    return folder


def run(*arguments, lines="Hello\n", status=0):
    arguments = ["chat", *map(str, arguments), "--device", "cpu"]
    result = CliRunner().invoke(app, arguments, input=lines, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(reciting("Sure", max_position_embeddings=48), tmp_path_factory.mktemp("model"))


@pytest.fixture
def prompts(monkeypatch):
    """Each text that the model is given."""
    seen, generate = [], transformers.LlamaForCausalLM.generate

    def recording(model, ids, **options):
        seen.append(byte_tokenizer().decode(ids[0]))
        return generate(model, ids, **options)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", recording)
    return seen


def test_each_line_is_a_message_in_one_conversation(folder, prompts):
    result = run(folder, "--system", "Be", lines="\ufeffOne\r\n\r\nTwó\n\n".encode())
    assert result.stdout == "Sure\nSure\n"
    assert prompts == ["s:Be;u:One;<turn>", "s:Be;u:One;a:Sure;u:Twó;<turn>"]
    assert (
        len(re.findall(r"\[5 tokens, [\d.]+ tokens/s, [\d.]+ s to the first]", result.stderr)) == 2
    )


def test_the_rate_leaves_out_the_wait_for_the_first_token(folder, monkeypatch):
    clock = iter([100, 103, 103.25, 103.5, 103.75, 104]).__next__
    module = sys.modules[Conversation.__module__]
    monkeypatch.setattr(module, "time", type("Time", (), {"perf_counter": clock}))
    assert "[5 tokens, 4.0 tokens/s, 3.00 s to the first]" in run(folder).stderr


def test_a_reply_arrives_in_whole_characters_as_it_is_made():
    model, pieces = reciting("aé\n 漢"), []
    model.register_forward_hook(lambda *_: pieces.append("|"))
    Conversation(model, byte_tokenizer(), None, 20, {}).reply("Hello", pieces.append)
    assert "".join(pieces) == "|a||é|\n| |||漢|"


def test_the_models_text_is_neither_markup_nor_a_command(tmp_path):
    result = run(saved(reciting("[b]\x1b\r\x07\x9b\t\n\u200d"), tmp_path))
    assert result.stdout == "[b]\\x1b\\r\\x07\\x9b\t\n\u200d\n"


def test_a_full_context_drops_the_oldest_messages(folder, prompts):
    result = run(folder, "--system", "Be", lines="First\nSecond\nThird\n")
    assert prompts[-1] == "s:Be;u:Second;a:Sure;u:Third;<turn>"
    assert result.stderr.count("the oldest 2 messages are gone") == 1


def test_a_reply_that_is_cut_short_says_why(folder):
    result = run(folder, "--max-new-tokens", 2)
    assert result.stdout == "Su\n" and "cut short by --max-new-tokens" in result.stderr
    result = run(folder, lines="x" * 41)
    assert result.stdout == "Sur\n" and "context is full" in result.stderr
    assert "cut short" not in run(folder, "--max-new-tokens", 5).stderr


def test_a_model_without_a_template_continues_each_line(tmp_path, prompts):
    folder = saved(reciting("Sure"), tmp_path, template=None)
    result = run(folder, lines="S\nSu\n")
    assert (result.stdout, prompts) == ("ure\nre\n", ["S", "Su"])
    assert "no chat template" in result.stderr
    assert "needs a chat template" in run(folder, "--system", "Be", status=2).stderr


def test_sampling_follows_its_options_and_its_seed(tmp_path):
    folder = saved(tiny_model("llama", vocab_size=VOCABULARY), tmp_path)

    def reply(*options):
        return run(folder, "--max-new-tokens", 12, *options).stdout

    greedy, sampled = reply(), reply("--temperature", 2, "--seed", 1)
    assert greedy == reply("--temperature", 0) == reply("--top-k", 1) == reply("--top-p", 1e-6)
    assert sampled == reply("--temperature", 2, "--seed", 1)
    assert len({greedy, sampled, reply("--temperature", 2, "--seed", 2)}) == 3
    assert greedy != reply("--repetition-penalty", 0.1)


def test_at_a_terminal_ctrl_c_stops_a_reply_and_an_error_ends_nothing(prompts, monkeypatch, capsys):
    model, calls = reciting("Sure", max_position_embeddings=48), iter(range(100))

    def interrupt(*_):
        if next(calls) == 2:
            raise KeyboardInterrupt

    model.register_forward_hook(interrupt)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"One\n{'x' * 60}\nTwo\n/clear\nThree\n"))
    chat._at_a_terminal(Conversation(model, byte_tokenizer(), None, 8, {}))
    assert prompts == ["u:One;<turn>", "u:One;a:Su;u:Two;<turn>", "u:Three;<turn>"]
    printed = capsys.readouterr()
    assert printed.out == "> Su\n> > Sure\n> > Sure\n> "
    assert "interrupted]" in printed.err and "no room for a reply" in printed.err


def test_ctrl_c_ends_a_pipe(folder, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", interrupt)
    assert run(folder, lines="One\nTwo\n", status=130).stderr.count("interrupted") == 1


@pytest.mark.parametrize(
    ("options", "lines", "status", "words"),
    [
        (["--temperature", "-1"], "", 2, "--temperature is -1"),
        (["--temperature", "nan"], "", 2, "--temperature is nan"),
        (["--top-p", "0"], "", 2, "--top-p is 0"),
        (["--repetition-penalty", "0"], "", 2, "--repetition-penalty is 0"),
        (["--dtype", "int8"], "", 2, "int8"),
        ([], "x" * 60, 1, "64 tokens, which leaves no room"),
        ([], b"\xff\n", 1, "utf-8"),
    ],
)
def test_bad_input_is_named(folder, options, lines, status, words):
    assert words in run(folder, *options, lines=lines, status=status).stderr


def test_a_model_that_cannot_chat_is_refused(tmp_path):
    refusing = saved(reciting("Sure"), tmp_path / "a", "{{ raise_exception('No system role') }}")
    assert "chat template failed: No system role" in run(refusing, status=1).stderr
    reciting("Sure").save_pretrained(tmp_path / "b")
    assert "no tokenizer" in run(tmp_path / "b", status=1).stderr
    assert "neither a folder" in run(tmp_path / "c", status=1).stderr


def test_the_end_of_input_ends_it(folder):
    assert run(folder, lines="").stdout == ""


def test_an_adapter_is_applied_with_its_own_tokenizer(folder, prompts, tmp_path):
    base = ng.from_pretrained(folder)
    model = adapted(base, ["q_proj"], modules_to_save=["lm_head"])
    model.model.lm_head.weight.data = reciting("Yes").lm_head.weight.data
    model.save_pretrained(tmp_path)
    assert run(tmp_path).stdout == "Yes\n"
    byte_tokenizer(f"Tuned {TEMPLATE}").save_pretrained(tmp_path)
    assert run(folder, "--adapter", tmp_path).stdout == "Yes\n"
    assert prompts == ["u:Hello;<turn>", "Tuned u:Hello;<turn>"]
