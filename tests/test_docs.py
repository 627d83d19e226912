"""The docs' code runs, and their links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *ROOT.glob("examples/*/README.md")]


def snippets():
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        marks = [pytest.mark.model] if any("from_pretrained" in block for block in blocks) else []
        if blocks:
            yield pytest.param(blocks, id=page.name, marks=marks)


@pytest.mark.parametrize("blocks", list(snippets()))
def test_the_snippets_of_a_page_run_in_order(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prometheus_client.REGISTRY", CollectorRegistry())
    namespace = {"__name__": "snippet"}
    for block in blocks:
        exec(re.sub(r"127\.0\.0\.1:\d+", "127.0.0.1:*", block), namespace)  # Any free port will do.


@pytest.mark.uncompiled
def test_a_request_takes_the_path_that_the_architecture_describes():
    section = (ROOT / "docs" / "architecture.md").read_text().split("## The path of a request")[1].split("\n## ")[0]
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    rows = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", section, re.MULTILINE)
    calls = []

    def note(frame, event, argument):
        if event == "call":
            owner = frame.f_locals.get("self")
            name = frame.f_code.co_name if owner is None else f"{type(owner).__name__}.{frame.f_code.co_name}"
            calls.append((name, frame.f_code.co_filename.rpartition("/core/")[2]))

    sys.setprofile(note)
    try:
        exec(example, {})
    finally:
        sys.setprofile(None)
    second_request = iter(calls[calls.index(rows[0], calls.index(rows[0]) + 1) :])
    assert len(rows) > 10 and [row for row in rows if row not in second_request] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
