"""prefixkv.hf.Engine end to end on real models, in float32 on the CPU.

python -m benchmarks.engine [SECTION ...] [--quick]

Each figure is a median with its range. Contestants take turns, and their tokens are compared.
"""

import argparse
import time

import torch
import transformers

from benchmarks.engine import processes, staying_on, throughput
from benchmarks.engine.common import Scale

SECTIONS = {
    "batch": throughput.batch,
    "decode": throughput.decode,
    "speculative": throughput.speculative,
    "images": staying_on.images,
    "adapters": staying_on.adapters,
    "windows": staying_on.windows,
    "overhead": staying_on.overhead,
    "repeat": processes.repeat,
    "store": processes.store,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that it runs; the figures mean nothing")
    parser.add_argument("--rounds", type=int, help="instead of each section's own number")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {torch.get_num_threads()} threads")
    for name in arguments.sections or SECTIONS:
        start = time.perf_counter()
        print(f"\n== {name}", flush=True)
        SECTIONS[name](Scale(arguments.quick, arguments.rounds))
        print(f"(this section took {time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
