"""What the command prints, and where it writes."""

import io
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from routed_experts._cli.heatmap import Load
from routed_experts._cli.plot import draw
from wire import body, expected, saved

CHAT = "vllm_granite_chat.json"
CONFIG = '{"num_hidden_layers": 24, "num_experts_per_tok": 8, "num_local_experts": 32}'
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, /dev/fd and any byte in a file name")


def shell(tmp_path, line):
    (tmp_path / "in").write_bytes(saved(CHAT))
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = f"{shlex.quote(sys.executable)} -m routed_experts {line}"
    return subprocess.run(command, shell=True, cwd=tmp_path, env=buffered, capture_output=True, text=True)


@on_linux
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("\x1b[2Jred", r"\x1b[2Jred"),
        ("two\nlines", r"two\nlines"),
        (os.fsdecode(b"caf\xe9"), r"caf\udce9"),
        ("a  b prompt_len= 回\u3000答", "a  b prompt_len= 回\u3000答"),
    ],
)
def test_a_file_name_is_shown_as_text(run, name, shown):
    assert run("inspect", name)[2] == f"routed-experts: {shown}: No such file or directory\n"
    Path(name).write_bytes(saved(CHAT))
    for command in (["decode", name], ["inspect", name], ["diff", name, name]):
        assert f"{shown}: vllm form" in run(*command)[1]
    assert json.loads(run("inspect", name, "--json")[1])[0]["file"] == name
    assert run("decode", name, "-o", f"{name}.npy")[1].endswith(f"wrote {shown}.npy\n")


def test_a_name_that_the_terminal_cannot_encode(run, monkeypatch):
    Path("回.json").write_bytes(saved(CHAT))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("inspect", "回.json")[0] == 0
    assert sys.stdout.buffer.getvalue().startswith(rb"\u56de.json: vllm form")


def test_a_servers_message_is_quoted_unchanged(run):
    err = run("decode", "in", given=body({"error": {"message": "bad  prompt_len=3, pass start= \x1b[31m"}}))[2]
    assert err.endswith(": bad  prompt_len=3, pass start= \\x1b[31m\n")


def test_a_bad_argument_is_shown_as_text(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("decode", "in", "\x1b[2J")
    assert capsys.readouterr().err.count("\\x1b[2J") == 1


@on_linux
@pytest.mark.native
@pytest.mark.parametrize(
    "line",
    [
        *(
            f"{command} {to}"
            for command in ("decode in", "inspect in --json", "--help")
            for to in (">/dev/full", ">&-")
        ),
        "decode in -o /dev/stdout >/dev/full",
        "decode - <&-",
    ],
)
def test_a_full_or_closed_stream_is_one_line(tmp_path, line):
    done = shell(tmp_path, line)
    assert (done.returncode, done.stderr.count("\n"), "std" in done.stderr or "standard" in done.stderr) == (2, 1, True)


@on_linux
@pytest.mark.native
@pytest.mark.parametrize("to", ["2>/dev/full", "2>&-"])
def test_the_exit_code_holds_without_standard_error(tmp_path, to):
    done = shell(tmp_path, f"inspect absent in --json {to}")
    assert (done.returncode, [entry["ok"] for entry in json.loads(done.stdout)]) == (2, [False, True])


@on_linux
@pytest.mark.native
@pytest.mark.parametrize("to", ["/dev/stdout >>out", "/dev/fd/3 3>>out"])
def test_an_output_that_the_shell_opened_is_appended_to(tmp_path, to):
    (tmp_path / "out").write_bytes(b"earlier")
    assert shell(tmp_path, f"decode in -o {to}").returncode == 0
    with (tmp_path / "out").open("rb") as file:
        assert file.read(7) == b"earlier"
        np.testing.assert_array_equal(np.load(file), expected(CHAT))
        assert file.read() == b""


@on_linux
@pytest.mark.native
def test_the_file_on_standard_input_is_not_overwritten(tmp_path):
    assert "also an input" in shell(tmp_path, "decode - -o in <in").stderr
    assert (tmp_path / "in").read_bytes() == saved(CHAT)


@pytest.mark.parametrize("config", [".", "config.json"])
@pytest.mark.parametrize("command", [["decode", "-o"], ["inspect", "--plot"]])
def test_no_input_is_overwritten(run, command, config):
    Path("config.json").write_text(CONFIG)
    Path("in").write_bytes(saved(CHAT))
    os.link("in", "same")
    for target in ("config.json", "in", "same"):
        status, _, err = run(*command, target, "in", "--config", config)
        assert (status, "also an input" in err) == (2, True)
    assert (Path("config.json").read_text(), Path("same").read_bytes()) == (CONFIG, saved(CHAT))


def test_an_output_is_on_the_disk_before_it_takes_its_name(run, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, os.path.exists("out.npy"))))
    run("decode", "in", "-o", "out.npy", given=saved(CHAT))
    assert synced == [(os.path.getsize("out.npy"), False)]


def test_the_plot_states_its_tokens_and_sets_starved_against_overloaded():
    counts = np.array([[0, 250, 1000, 4000, 750, 0], [0] * 6])
    axes = draw([Load(counts, top_k=2)]).axes[0]
    assert "3,000 tokens" in axes.get_title(loc="left")
    [image] = axes.images
    assert image.norm(image.get_array()[0, 1:4]).tolist() == pytest.approx([1 / 6, 1 / 2, 5 / 6])
    (unused, starved, even, overloaded, *_), (absent, *_) = image.to_rgba(image.get_array())[..., :3].tolist()
    assert starved[2] > starved[0]
    assert overloaded[0] > overloaded[2]
    assert (max(unused), min(even) > 0.9, 0 < min(absent) == max(absent) < 0.9) == (0, True, True)
    assert [text.get_text() for text in axes.get_legend().texts] == ["never chosen", "no routing"]
