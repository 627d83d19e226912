"""End-to-end benchmarks of `prefixkv.hf.Engine`. Run them with `python -m benchmarks.engine`."""
