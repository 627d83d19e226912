"""`python -m prefixkv`."""

from prefixkv.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
