"""The entry point: exit codes, one-line errors, and help without heavy imports."""

import os
import subprocess
import sys

import pytest

from prefixkv import COMPILED, InvalidValueError, __version__
from prefixkv.cli import demo, main

WITHOUT_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["torch", "rich", "transformers", "peft", "PIL", "matplotlib"]))
from prefixkv.cli import main
sys.exit(main())
"""


def command(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], text=True, **(options or {"capture_output": True}))


def test_the_build_is_named():
    assert command("-m", "prefixkv", "--build").stdout == ("compiled\n" if COMPILED else "uncompiled\n")


def test_the_version_through_python_m():
    done = command("-m", "prefixkv", "--version")
    assert (done.returncode, done.stdout) == (0, f"prefixkv {__version__}\n")


@pytest.mark.parametrize(("arguments", "word"), [([], "replay"), (["demo"], "adapters"), (["replay"], "trace")])
def test_help_needs_no_libraries(arguments, word):
    done = command("-c", WITHOUT_LIBRARIES, *arguments, "--help")
    assert (done.returncode, done.stderr) == (0, "") and word in done.stdout


def test_a_missing_extra_is_named_in_one_line():
    done = command("-c", WITHOUT_LIBRARIES, "demo")
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and 'pip install ".[demo]"' in line


@pytest.mark.parametrize("arguments", [[], ["dance"], ["demo", "videos"], ["demo", "--file"]])
def test_bad_arguments_give_the_usage(arguments, capsys):
    assert main(arguments) == 2
    assert capsys.readouterr().err.startswith("usage: prefixkv")


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [(InvalidValueError("two\nlines"), 2, "error: two lines"), (KeyboardInterrupt(), 130, "interrupted")],
)
def test_errors_and_ctrl_c_have_no_traceback(error, code, message, monkeypatch, capsys):
    def fail(arguments):
        raise error

    monkeypatch.setattr(demo, "_run", fail)
    assert main(["demo"]) == code
    assert capsys.readouterr().err == f"prefixkv: {message}\n"


def test_a_reader_that_has_gone_is_not_an_error_to_print():
    read, write = os.pipe()
    os.close(read)
    script = "from prefixkv.cli import demo, main; demo._run = lambda _: print('x'); exit(main(['demo']))"
    done = command("-c", script, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, "")
