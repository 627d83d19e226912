"""The adaptive policy, which learns what kinds of run come back. `policy` is the place to start."""
