"""What KV depends on: tokens, prompts, digests and the hash chain."""
