"""`--file` takes text as people save it, and names what it cannot take."""

import gzip
import unicodedata

import pytest

from prefixkv.cli import main
from prefixkv.cli.demo._files import read_document

TEXT = "Café “Über”\n\n\tIt costs €5."
SAVED = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "utf-16 big-endian with no mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "windows-1252": TEXT.encode("cp1252"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "crlf twice converted": TEXT.replace("\n", "\r\r\n").encode(),
    "stray blanks": ("\n" + TEXT.replace("\n", " \n") + "\n\n\x1a").encode(),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
    "colour codes": f"\x1b[1;32m{TEXT}\x1b[0m".encode(),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_text(form, tmp_path):
    (tmp_path / "text").write_bytes(SAVED[form])
    assert read_document(str(tmp_path / "text")) == (TEXT, "Windows-1252" if form == "windows-1252" else None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["Hi", "Größe: 5 m²; ½ ¾ ±3°", "mais l'âme", "{{[[<<$$%%^^&&>>]]}} ÄÖÜ"])
def test_short_texts_and_symbols_are_not_taken_for_another_encoding(text, encoding, tmp_path):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    assert read_document(str(tmp_path / "text")).text == text


def test_a_huge_file_may_be_cut_inside_a_character(tmp_path):
    (tmp_path / "text").write_text("日" * 2_000_000, "utf-8")
    assert read_document(str(tmp_path / "text")) == ("日" * (2**22 // 3), None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "no text"),
        (" \r\n".encode("utf-8-sig"), "no text"),
        (b"%PDF-1.7\n", "a PDF"),
        (b"PK\x03\x04", "Word"),
        (b"{\\rtf1 Hello}", "RTF"),
        (gzip.compress(b"Hello", mtime=0), "compressed"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR\x00\x00\x01\x00", "not text"),
        (TEXT.encode("utf-16")[:-1], "not text"),
        ("今日は、いい天気です。".encode("cp932"), "not text"),
    ],
)
def test_what_is_not_text_is_refused_before_a_model_loads(content, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "notes.txt").write_bytes(content)
    assert main(["demo", "--file", str(tmp_path / "notes.txt")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "notes.txt" in line and message in line
