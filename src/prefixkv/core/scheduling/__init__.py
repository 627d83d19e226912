"""Sequences and steps: who holds which blocks, and who runs next."""
