"""`abyssal chat`, on a terminal and from a pipe."""

import json
import os
import stat

import pytest

import abyssal
import families
import golden
from abyssal._cli.chatting import grammar, history, saved
from commands import output_of, refusal_of, run
from terminals import ALT_ENTER, CTRL_C, ENTER, UP, chatting, pasted
from texts import assistant, user

SAVED = golden.FOLDER / "conversation-v1.json"
CODES = "The door code is 4821. The safe code is 1937."
DOOR = "What is the door code?"


def questions_in(path):
    return [each["content"] for each in saved.load(path) if each["role"] == "user"]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_conversation_survives_ctrl_c_and_every_command(tmp_path):
    file = tmp_path / "my chat.json"
    with chatting("demo", state=tmp_path) as chat:
        assert "Noted." in chat.say(CODES)
        chat.press("half a line" + CTRL_C)
        chat.until_prompt()
        chat.press(CTRL_C)
        assert "/bye leaves" in chat.until_prompt()
        assert "/save FILE" in chat.say("/?")
        assert "did you mean /clear?" in chat.say("/claer")
        assert "The door code is 4821." in chat.say(DOOR)

        answer = chat.say("What is 418 + 267?")
        assert answer.startswith("Thinking... 4")
        assert "The sum is 685." in answer
        assert " tokens/s, " in answer
        assert "\x1b[2m418+267" in chat.output
        assert "Reasoning is off" in chat.say("/think")
        assert "Thinking" not in chat.say("/retry")
        chat.say("/undo")

        assert "Saved" in chat.say(f"/save '{file}'")
        assert "Cleared" in chat.say("/clear")
        assert "nothing to save" in chat.say(f"/save {file}")
        assert "No such file" in chat.say(f"/load {tmp_path / 'absent'}")
        assert "The sum is 685." in chat.say(f"/load {file}")
        chat.say("/think on")
        assert "The door code is 4821." in chat.say(DOOR)
    assert questions_in(file) == [CODES, DOOR, "What is 418 + 267?"]
    assert "Ones" in saved.load(file)[-1]["reasoning_content"]
    assert mode_of(file) == mode_of(tmp_path / "abyssal" / "history") == 0o600


def test_several_lines_are_one_message_and_the_next_run_recalls_them(tmp_path):
    typed = {
        f'"""{ENTER}a{ENTER}{ENTER}/clear{ENTER}"""': "a\n\n/clear",
        f"b\\{ENTER}c{ALT_ENTER}d": "b\nc\nd",
        "//help me": "/help me",
        "/usr/bin is what?": "/usr/bin is what?",
        pasted("  e\r\n\tf \x1b]0;title\x07"): "  e\n\tf \x1b]0;title\x07",
    }
    with chatting("demo", "-n", 1, state=tmp_path) as chat:
        for keys in typed:
            assert "cut short by --max-tokens 1" in chat.say(keys)
        chat.say(f"/save {tmp_path / 'first'}")
    assert questions_in(tmp_path / "first") == list(typed.values())

    with chatting("demo", "-n", 1, state=tmp_path) as again:
        again.until("Send a message")
        again.press(UP)
        again.until("/save")
        again.say(UP)
        again.say(f"/save {tmp_path / 'second'}")
    assert questions_in(tmp_path / "second") == list(typed.values())[-1:]
    assert "\x1b]" not in chat.output + again.output


def test_ctrl_c_stops_only_the_reply_and_history_can_be_off(tmp_path):
    """The model repeats one token, and has room for a million."""
    model = families.write(
        tmp_path / "model", families.QWEN_TEMPLATE, max_position_embeddings=2**20
    )
    flags = ("--logit-bias", "90=100", "--draft-tokens", 0, "--prefill-chunk", 1)
    word = abyssal.LLM(model, max_context=64).detokenize([90])
    with chatting(model, *flags, state=tmp_path, env={"ABYSSAL_HISTORY": "0"}) as chat:
        chat.send("hi")  # So a paste would now be marked.
        chat.until(word * 5)
        assert not chat.edits_lines()
        chat.press(CTRL_C)
        assert "stopped" in chat.until_prompt()

        (tmp_path / "long").write_text(SAVED.read_text().replace(CODES, "x " * 100_000))
        chat.say(f"/save {tmp_path / 'first'}")
        chat.say(f"/load {tmp_path / 'long'}")
        chat.send("more")
        chat.until("Reading the prompt")
        chat.press(CTRL_C)
        assert "Stopped before the reply" in chat.until_prompt()
        chat.say(f"/save {tmp_path / 'second'}")
    question, answer = saved.load(tmp_path / "first")
    assert (question, answer["content"][: 5 * len(word)]) == (user("hi"), word * 5)
    assert saved.load(tmp_path / "second") == saved.load(tmp_path / "long")
    assert not (tmp_path / "abyssal").exists()


def test_a_full_context_hides_old_turns_from_the_model_alone(tmp_path):
    with chatting("demo", "-c", 64, state=tmp_path) as chat:
        chat.say(CODES)
        cut = chat.say("What is 418 + 267?")
        assert "filled the context of 64 tokens (--max-context allows up to 4096)" in cut
        retried = chat.say("/retry")
        assert "no longer sees its first 2 messages" in retried
        assert "The sum is 685." in retried
        assert "too long for the context" in chat.say("x" * 70)
        assert "no longer sees its first 4 messages" in chat.say("x" * 40)
        chat.say(f"/save {tmp_path / 'all'}")
    assert questions_in(tmp_path / "all") == [CODES, "What is 418 + 267?", "x" * 40]


def test_a_script_gets_an_error_for_a_full_context_or_a_wrong_command():
    assert "too long" in refusal_of("chat", "demo", "-c", 64, stdin="x" * 70)
    assert "//etc" in refusal_of("chat", "demo", stdin="/etc\nhi\n")


def test_the_first_format_still_loads_and_a_pipe_takes_blocks(tmp_path):
    lines = f'/load {SAVED}\n{DOOR}\n"""\na\n/bye\n"""\n/save {tmp_path / "out"}\n/quit\nhi\n'
    printed = output_of("chat", "demo", stdin=lines)
    assert printed.startswith("<think></think>The door code is 4821.\n")
    assert saved.load(tmp_path / "out")[:4] == json.loads(SAVED.read_text())["messages"]
    assert questions_in(tmp_path / "out")[2:] == [DOOR, "a\n/bye"]


def test_piped_text_in_another_encoding_is_named():
    result = run("chat", "demo", stdin="café\n".encode("latin-1"))
    assert result.returncode == 1
    assert result.stderr == "abyssal: standard input is not UTF-8 text: save it as UTF-8\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" /HELP ", grammar.Order("help", "")),
        ("/save  a b", grammar.Order("save", "a b")),
        ("/system a\nb", grammar.Order("system", "a\nb")),
        ("// a comment", "// a comment"),
        ("/tmp\nis full", "/tmp\nis full"),
        ('"""/bye"""', "/bye"),
        ('"""Doc."""\npass', '"""Doc."""\npass'),
    ],
)
def test_a_command_is_told_from_a_message(typed, meant):
    assert (grammar.is_open(typed), grammar.parse(typed)) == (False, meant)


def test_a_docstring_does_not_close_a_block():
    assert grammar.is_open('"""\ndef f():\n    """Doc."""')
    assert grammar.is_open('"""\ndef f():\n    """Doc')


def test_a_conversation_loads_as_windows_saves_it(tmp_path):
    (tmp_path / "copy").write_text(SAVED.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert saved.load(tmp_path / "copy") == saved.load(SAVED)


def changed(**fields):
    return json.dumps(json.loads(SAVED.read_text()) | fields).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"My notes\n", "nor valid JSON"),
        (b"[" * 100_000, "nor valid JSON"),
        (b'{"messages": []}', "not a saved conversation"),
        (SAVED.read_text().encode("utf-16"), "not UTF-8"),
        (SAVED.read_text().encode("utf-16-le"), "not UTF-8"),
        (changed(version=2), "version 2"),
        (changed(messages={}), "must be a list"),
        (changed(messages=[user("a"), {"role": "tool"}]), "role of message 2"),
        (changed(messages=[user(None)]), "content of message 1"),
        (changed(messages=[user("\ud800")]), "not valid Unicode"),
        (changed(messages=[assistant("a") | {"tool_calls": []}]), "tool_calls"),
    ],
    ids=range(11),
)
def test_another_file_is_neither_loaded_nor_replaced(tmp_path, content, cause):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(abyssal.Error, match=cause):
        saved.load(path)
    with pytest.raises(abyssal.Error, match="choose another name"):
        saved.save(path, [user("a")])
    assert path.read_bytes() == content


def test_a_name_or_a_text_that_no_file_can_have_is_only_an_error(tmp_path):
    with pytest.raises(abyssal.Error, match="too long"):
        saved.load(tmp_path / ("x" * 300))
    with pytest.raises(abyssal.Error, match="not valid Unicode"):
        saved.save(tmp_path / "file", [user(os.fsdecode(b"caf\xe9"))])


def test_a_failed_save_leaves_the_earlier_one(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    (link := tmp_path / "link").symlink_to("file")
    for text in ("a", "b"):
        saved.save(link, [user(text)])
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(abyssal.Error, match="not saved: No space"):
        saved.save(link, [user("c")])
    assert saved.load(tmp_path / "file") == [user("b")]
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_history_keeps_its_latest_entries_and_may_be_unwritable(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    kept, entries = history.open_history(True), [f"{n}\n{'x' * 50_000}" for n in range(30)]
    for entry in entries:
        kept.append_string(entry)
    assert list(history.open_history(True).load_history_strings()) == entries[:-11:-1]

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "abyssal" / "history"))
    assert list(history.open_history(True).load_history_strings()) == []
    assert "will not be kept" in capsys.readouterr().err
