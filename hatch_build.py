"""Compiles the inner core into a wheel, if it can.

`PREFIXKV_COMPILE=1` makes a failure fatal, and `PREFIXKV_COMPILE=0` skips the attempt.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CORE = Path("prefixkv/core")
# No module with a public class is among these, since users subclass, patch, pickle and inspect those.
MYPYC_MODULES = {
    ".": "counters",
    "arrays": "ints",
    "values": "content hashing tokens",
    "cache": "allocator groups matching node table tree",
    "eviction": "evictor history lru passed points queue",
    "scheduling": "admission batch builder checkpointing dense_tables drafts grants holder indices lifecycle "
    "open_steps placement planner preemption request rows scheduler state working_states",
    "outside": "fetching",
}
CYTHON_MODULES = ["arrays/loops.py", "arrays/step_loops.py", "arrays/table_loops.py"]
CYTHON_DIRECTIVES = {
    "annotation_typing": False,  # The annotations are for mypy. The C types are in the .pxd files.
    "infer_types": True,
    "initializedcheck": False,
    "wraparound": False,
}


class CompileCore(BuildHookInterface):
    def initialize(self, version, build_data):
        wanted = os.environ.get("PREFIXKV_COMPILE", "")
        if wanted not in ("", "0", "1"):
            raise ValueError(f"PREFIXKV_COMPILE must be 0 or 1, not {wanted!r}")
        if version == "editable" or wanted == "0":  # A binary beside its source would hide every later edit.
            return
        self.scratch = tempfile.TemporaryDirectory()
        scratch = Path(self.scratch.name)
        shutil.copytree(Path(self.root, "src/prefixkv"), scratch / "prefixkv")
        result = subprocess.run([sys.executable, __file__], cwd=scratch, stderr=subprocess.PIPE, errors="replace")
        if result.returncode:
            if wanted == "1":
                raise RuntimeError(f"prefixkv did not compile:\n{result.stderr}")
            print(result.stderr, file=sys.stderr)
            cause = next((line for line in result.stderr.splitlines() if "error:" in line.lower()), "see `pip -v`")
            self.warn(f"prefixkv did not compile, so it is installed as plain Python, which is slower: {cause[:200]}")
            return
        for binary in (scratch / "prefixkv").rglob("*"):
            if binary.suffix in (".so", ".pyd"):
                build_data["force_include"][str(binary)] = binary.relative_to(scratch).as_posix()
        build_data.update(pure_python=False, infer_tag=True)

    def warn(self, message):
        self.app.display_warning(message)
        if not sys.stderr.isatty():  # pip shows a build's output only if it fails.
            with suppress(OSError), open("/dev/tty", "w") as terminal:
                print(f"\n{message}", file=terminal)


def compile_in_place():
    """Compile the copy of the package that is in the working directory."""
    import numpy
    from Cython.Build import cythonize
    from mypyc.build import mypycify
    from setuptools import setup

    paths = [str(CORE / package / f"{name}.py") for package, names in MYPYC_MODULES.items() for name in names.split()]
    # numpy's types differ between its releases, and gain nothing here.
    options = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    extensions = mypycify(options + paths, opt_level="2", debug_level="0", group_name="prefixkv.core._inner")
    loops = cythonize([str(CORE / path) for path in CYTHON_MODULES], compiler_directives=CYTHON_DIRECTIVES, quiet=True)
    # mypyc makes warnings fatal, and a new compiler brings new ones.
    flags = [] if os.name == "nt" else ["-g0", "-w"]
    if sys.platform == "linux":  # Calls within a binary, and into Python, then take no detour.
        flags += ["-fvisibility=hidden", "-fno-plt"]
    for extension in loops:
        extension.include_dirs.append(numpy.get_include())
        extension.extra_compile_args = [] if os.name == "nt" else ["-O3"]
    for extension in extensions + loops:
        extension.extra_compile_args = extension.extra_compile_args + flags  # mypyc's share one list.
    arguments = ["--quiet", "build_ext", "--inplace", f"--parallel={os.cpu_count() or 1}"]
    setup(name="prefixkv", packages=[], ext_modules=extensions + loops, script_args=arguments)


if __name__ == "__main__":
    compile_in_place()
