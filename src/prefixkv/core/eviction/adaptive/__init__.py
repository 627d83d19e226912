"""The adaptive policy, which learns what categories of run come back. `policy` is the place to start."""
