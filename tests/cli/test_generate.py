import io
import itertools
import re
import subprocess
import sys

import pytest

import gpurt
from gpurt.cli import main
from gpurt.cli.terminal import without_controls
from gpurt.llm import Model
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer.convert import convert
from tests.llm.checkpoints import write_checkpoint, write_tokenizer
from tests.llm.graphs import CPU

USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPURT_CACHE_DIR", str(tmp_path / "cache"))
    return write_checkpoint(tmp_path / "model")


@pytest.fixture
def generate(capsys):
    def run(*arguments):
        try:
            status = main(["generate", "--provider", "cpu", "--max-tokens", "20", *map(str, arguments)])
        except SystemExit as stopped:
            status = stopped.code
        return status, *capsys.readouterr()

    return run


def assert_fails(result, cause):
    status, out, err = result
    assert status != 0 and out == ""
    assert re.fullmatch(f"gpurt: error: .*{cause}.*\n", err)


@pytest.mark.parametrize(
    ("flags", "prompt", "options"),
    [
        ([], [USER], {}),
        (["--raw"], "Hi", {}),
        (["--system", "Be brief"], [{"role": "system", "content": "Be brief"}, USER], {}),
        (
            ["--temperature", 2, "--top-k", 9, "--top-p", 0.5, "--seed", 3],
            [USER],
            {"temperature": 2, "top_k": 9, "top_p": 0.5, "seed": 3},
        ),
        (
            ["--frequency-penalty", 2, "--logit-bias", '{"70": 5}', "--no-speculate"],
            [USER],
            {"frequency_penalty": 2, "logit_bias": {70: 5}},
        ),
    ],
)
def test_the_reply_goes_to_stdout_and_the_speed_to_stderr(folder, generate, flags, prompt, options):
    status, out, err = generate(folder, "Hi", *flags)
    assert (status, out) == (
        0,
        Model(folder, provider=CPU).generate(prompt, max_tokens=20, **options).text + "\n",
    )
    assert re.fullmatch(rf"prompt: \d+ tokens in .* s; reply: 20 tokens at [\d.]+ tokens/s on {CPU}\n", err)


def test_the_prompt_may_follow_an_option(folder, generate):
    assert generate(folder, "--seed", 1, "Hi")[1] == generate(folder, "Hi")[1] != ""


def test_constraints(folder, generate, tmp_path):
    write_tokenizer(folder, eos_token="<|end|>")
    (tmp_path / "schema.json").write_text('{"const": 42}')
    assert generate(folder, "Hi", "--json-schema", f"@{tmp_path / 'schema.json'}")[1] == "42\n"
    assert generate(folder, "Hi", "--choice", "yes", "--choice", "no")[1] in ("yes\n", "no\n")


def test_without_a_prompt_it_chats(folder, generate, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n\n{'x' * 3000}\nAnd?\n/clear\nHi\n"))
    status, out, err = generate(folder, "--system", "Hm")
    chat = Model(folder, provider=CPU).conversation([{"role": "system", "content": "Hm"}])
    first, second = (chat.generate(text, max_tokens=20).text for text in ("Hi", "And?"))
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    assert "no room for a reply" in err


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(folder, generate, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAnd?\n"))
    for terminal in (sys.stdin, sys.stdout):
        monkeypatch.setattr(terminal, "isatty", lambda: True, raising=False)
    runs, run = itertools.count(), gpurt.InferenceSession.run_with_iobinding

    def interrupt_the_third_run(*arguments):
        if next(runs) == 2:
            raise KeyboardInterrupt
        run(*arguments)

    monkeypatch.setattr(gpurt.InferenceSession, "run_with_iobinding", interrupt_the_third_run)
    assert generate(folder, "--logit-bias", '{"64": 99}')[:2] == (0, f"> aa\n> {'a' * 20}\n> ")


def test_stop_strings(folder, generate):
    text = generate(folder, "Hi")[1]
    stop = text[8:10]
    assert generate(folder, "Hi", f"--stop={stop}", "--stop", "unsaid")[1] == text.partition(stop)[0] + "\n"


def test_the_prompt_may_come_from_stdin(folder, generate, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    assert generate(folder, "-")[1] == generate(folder, "Hi")[1]


def test_a_model_without_a_template_continues_the_prompt(folder, generate):
    write_tokenizer(folder, chat_template=None)
    _, out, err = generate(folder, "Hi")
    assert out == generate(folder, "Hi", "--raw")[1] and "no chat template" in err
    assert_fails(generate(folder, "Hi", "--system", "Be brief"), "no chat template")


def test_a_full_context_is_reported(folder, generate):
    status, _, err = generate(folder, "Hi", "--raw", "--context-length", 3)
    assert status == 0 and "filled the context of 3 tokens" in err


def test_a_terminal_is_not_sent_control_characters(folder, generate, monkeypatch):
    arguments = folder, "Hi", "--temperature", 5, "--seed", 0, "--max-tokens", 60
    piped = generate(*arguments)[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate(*arguments)[1] == without_controls(piped) != piped
    assert without_controls("\x1b[2Ja\tb\r\n\x9b") == "[2Ja\tb\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--raw"], "--raw needs a prompt"),
        ([" "], "the prompt is empty"),
        (["x" * 50, "--context-length", 40], "no room for a reply in a context of 40"),
        (["Hi", "--context-length", 9999], "at most 2048"),
        (["Hi", "--max-tokens", "many"], "--max-tokens"),
        (["Hi", "--json-schema", "{"], "not valid JSON"),
        (["Hi", "--grammar", "@missing.lark"], "cannot read missing.lark"),
        (["Hi", "--logit-bias", "[1]"], "token ids"),
        (["Hi", "--revision", "v2"], "no revision"),
        (["Hi", "--temperature", -1], "temperature"),
        (["Hi", "--precision", "int3"], "--precision"),
    ],
)
def test_bad_arguments(folder, generate, arguments, cause):
    assert_fails(generate(folder, *arguments), cause)


def test_cuda_is_not_silently_replaced(folder, generate, monkeypatch):
    monkeypatch.setattr("gpurt.get_available_providers", lambda: [CPU])
    assert_fails(generate(folder, "Hi", "--provider", "cuda"), "CUDAExecutionProvider is not available")


def test_what_is_not_a_model(folder, generate):
    assert_fails(generate(folder / "missing", "Hi"), "no such folder")
    assert_fails(generate(folder / "config.json", "Hi"), "is a file")
    assert_fails(generate(folder.parent, "Hi"), "holds no model")


@pytest.mark.parametrize("damage", ["missing", "truncated"])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "tokenizer.json",
        "model.safetensors",
        "genai_config.json",
        "model.onnx",
        "model.onnx.data",
    ],
)
def test_damaged_files(folder, generate, name, damage):
    if not (folder / name).exists():
        folder = convert(ModelFiles(folder), "float32", "cpu")
        write_tokenizer(folder)
    path = folder / name
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert_fails(generate(folder, "Hi"), re.escape(name))


def test_without_the_extra_it_says_how_to_install_it():
    script = (
        "import runpy, sys; sys.modules['tokenizers'] = None; runpy.run_module('gpurt', run_name='__main__')"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "generate", "m", "Hi"], capture_output=True, text=True
    )
    assert_fails((result.returncode, result.stdout, result.stderr), r"\.\[llm\]")


def test_a_reader_that_leaves_causes_no_traceback(folder):
    command = [sys.executable, "-m", "gpurt", "generate", folder, "Hi", "--provider", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
