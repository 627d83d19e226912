"""Writes the manual's table of models from a sweep's verdicts."""

import re
from collections import Counter, defaultdict

import transformers

MARKER = "<!-- `make models` writes all below. -->\n"
_INPUTS = {"text": "Text", "image": "Images", "video": "Video", "audio": "Audio"}
_OUTCOMES = ("equal", "refused", "untested")
_FORMS = {"text": "Equal, with the whole processor", "ids": "Equal, with the image processor and token ids"}


def write_table(path, verdicts):
    lines = [
        f"For transformers {transformers.__version__}:",
        "",
        "| Input | Equal | Refused | Untested |",
        "|---|---|---|---|",
    ]
    for given, title in _INPUTS.items():
        counts = Counter(verdict.outcome for verdict in verdicts if verdict.given == given)
        lines.append(f"| {title} | {' | '.join(str(counts[outcome]) for outcome in _OUTCOMES)} |")
    for given, title in _INPUTS.items():
        rows = defaultdict(list)
        for verdict in verdicts:
            if verdict.given == given:
                rows[_OUTCOMES.index(verdict.outcome), _label(verdict)].append(f"`{verdict.kind}`")
        lines += ["", f"## {title}", "", "| Result | Types |", "|---|---|"]
        for (_, label), kinds in sorted(rows.items(), key=lambda row: (row[0][0], -len(row[1]), row[0][1])):
            lines.append(f"| {label} | {', '.join(sorted(kinds))} |")
    path.write_text(path.read_text().partition(MARKER)[0] + MARKER + "\n" + "\n".join(lines) + "\n")


def _label(verdict):
    if verdict.outcome == "equal":
        return f"Equal: {verdict.detail}" if verdict.given == "text" else _FORMS[verdict.detail]
    if verdict.outcome == "untested":
        return "Untested"
    reason = re.sub(r"^\w+ 0 (?=changes)", "it ", verdict.detail)
    # Without the particulars, types that are refused for one cause share a row.
    return "Refused: " + re.sub(r" \(.*| by [\d.]+%|, so .*|^\w+ 0 cannot be processed: ", "", reason)
