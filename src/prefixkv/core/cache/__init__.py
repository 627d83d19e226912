"""Which block holds what: the allocator, the radix tree, and prefix matching."""
