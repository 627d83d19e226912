"""Which checks a sweep has, and what comes of one."""

import contextlib
import io
import re
import traceback
import warnings
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.hf.sweep import checks


class Verdict(NamedTuple):
    kind: str
    given: str
    outcome: str
    detail: str


def list_checks():
    """Each as (type, input, the name of its auto class)."""
    text, vision = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    found = [(kind, "text", "AutoModelForCausalLM") for kind in text]
    for auto, kinds in (
        ("AutoModelForImageTextToText", vision),
        (
            "AutoModelForSeq2SeqLM",
            [kind for kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES if kind not in vision],
        ),
    ):
        for kind in kinds:
            config = transformers.CONFIG_MAPPING[kind]
            takes = [
                name
                for name in ("video", "audio")
                if hasattr(config, f"{name}_token_id") or hasattr(config, f"{name}_token_index")
            ]
            found += [(kind, name, auto) for name in ["image"] * (kind in vision) + takes]
    return found


def run_check(trace, check):
    kind, given, auto = check
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            auto = getattr(transformers, auto)
            detail = checks.check_text(kind, auto) if given == "text" else checks.check_media(kind, auto, given)
        return Verdict(kind, given, "equal", detail)
    except Exception as error:
        outcomes = {checks.NoReference: "untested", checks.Refused: "refused", checks.Wrong: "WRONG"}
        outcome = outcomes.get(type(error), "CRASHED")
        if trace or outcome == "CRASHED":
            traceback.print_exc()
        reason = re.sub(
            r"^(request \d: )?(Engine (cannot run|takes no) [^:]*: )?(this is \S+ and )?",
            "",
            " ".join(str(error).split()),
        )
        return Verdict(kind, given, outcome, reason)
