import os
import re
import subprocess
import sys

import pytest

from examples.mingpt.text import TextError, read_text

TEXT = "Déjà vu: a naïve “quote”, and a snake 🐍.\nA second line.\n" * 3


def run_mingpt(*flags, **env):
    command = [sys.executable, "-m", "examples.mingpt.train", *flags]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize("flags", [[], ["--compile"], ["--device=cpu"]], ids=["tpu", "compiled", "cpu"])
def test_trains_on_a_file_named_relative_to_where_bazel_was_run(tmp_path, flags):
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-16")

    result = run_mingpt("--text=book.txt", "--steps=3", *flags, BUILD_WORKING_DIRECTORY=str(tmp_path))

    assert result.returncode == 0, result.stderr
    assert f"on {len(TEXT)} characters" in result.stdout
    assert re.search(r"^final loss: \d\.\d+\ntokens a second: [\d,]+ .*\ncompiles: \d+$", result.stdout, re.MULTILINE)


def test_a_missing_file_gets_one_line(tmp_path):
    result = run_mingpt(f"--text={tmp_path}/absent.txt")

    assert (result.returncode, result.stderr) == (1, f"{tmp_path}/absent.txt: No such file or directory.\n")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(mark, encoding) for mark in ["", "\ufeff"] for encoding in ["utf-8", "utf-16-le", "utf-16-be"]]
    + [("\ufeff", "utf-32-le"), ("\ufeff", "utf-32-be")],
)
def test_encodings_and_line_endings_give_the_same_text(tmp_path, mark, encoding, newline):
    path = tmp_path / "book.txt"
    path.write_text(mark + TEXT, encoding=encoding, newline=newline)

    assert read_text(path, min_length=len(TEXT)) == TEXT


def test_a_letter_and_its_combining_accent_are_one_character(tmp_path):
    path = tmp_path / "book.txt"
    path.write_text("cafe\u0301", encoding="utf-8")

    assert read_text(path, min_length=1) == "caf\u00e9"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (b"\xef\xbb\xbf \r\n", "the file is empty"),
        (b"Too few.", "too short: it has 8 characters, and training needs 65"),
        ("café au lait".encode("cp1252") * 9, "not UTF-8 text: invalid continuation byte at byte 3"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16-LE text: truncated data"),
        (bytes(100), "not text"),
    ],
    ids=["empty", "blank", "short", "cp1252", "truncated", "binary"],
)
def test_an_unusable_file_is_named_with_the_cause(tmp_path, data, cause):
    path = tmp_path / "book.txt"
    path.write_bytes(data)

    with pytest.raises(TextError, match=re.escape(f"{path}: {cause}")):
        read_text(path, min_length=65)
