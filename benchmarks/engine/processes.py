"""What only a fresh process shows: its first hit, and a prefix that another process left in a store."""

import multiprocessing
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

from benchmarks.engine.common import first_token, prefix, questions, report, report_agreement, run, text_model
from prefixkv.hf import Engine, Request


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def repeat(scale):
    long = prefix(scale.size(600, 32)) + questions()[0]
    short = [prefix(110, 700) + question for question in questions()[:4]]
    same, different = zip(*(in_fresh_process(_repeats, long, short) for _ in range(scale.rounds(3))))
    figures = dict(zip(("first", "second", "third"), zip(*same)))
    report(f"The same {len(long)} tokens three times in a fresh process, seconds to the first token", figures, "first")
    figures = {f"question {number}": values for number, values in enumerate(zip(*different), 1)}
    report("Then four short questions after a new prefix of 110 tokens", figures, "question 1")


def _repeats(long, short):
    engine = Engine(text_model())
    return [[first_token(engine, Request(p, max_new_tokens=2))[0] for p in prompts] for prompts in ([long] * 3, short)]


def store(scale):
    shared = prefix(scale.size(1500, 48))
    with ExitStack() as stack:
        stores = {"disk": stack.enter_context(tempfile.TemporaryDirectory())}
        if program := shutil.which("valkey-server") or shutil.which("redis-server"):
            stores["server"] = stack.enter_context(_server(program))
        else:
            print("Neither valkey-server nor redis-server is installed, so only the disk is measured.")
        for place in stores.values():
            with Engine(text_model(), store=place) as engine:
                run(engine, [Request([*shared, 0], max_new_tokens=1)])
        figures = {"computed": []}
        outputs = []
        for turn in range(scale.rounds(2)):
            prompt = [*shared, 1 + turn, *questions()[turn % 8]]  # Or it would hit what the last round stored.
            for name, place in stores.items():
                loaded, computed = in_fresh_process(_load_and_compute, place, prompt)
                figures["computed"].append(computed[0])
                figures.setdefault(f"from the {name} ({loaded[1]} reused)", []).append(loaded[0])
                outputs.append(loaded[2] == computed[2])
    report(f"A second process and a prefix of {len(shared)} tokens, seconds to the first token", figures, "computed")
    report_agreement([True, *outputs])
    print("  the files were just written, so they come from the operating system's page cache")


def _load_and_compute(place, prompt):
    """Loading goes first, so that it and not the baseline pays for whatever a first request costs."""
    request = Request(prompt, max_new_tokens=8, ignore_eos=True)
    with Engine(text_model(), store=place) as engine:
        loaded = first_token(engine, request)
    return loaded, first_token(Engine(text_model(), prefix_cache=False), request)


@contextmanager
def _server(program):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not any("Ready to accept" in line for line in server.stdout):
                    raise SystemExit(f"{program} did not start")
                yield f"redis://127.0.0.1:{port}"
            finally:
                server.terminate()
