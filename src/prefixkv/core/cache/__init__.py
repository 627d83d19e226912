"""Which block holds what: the allocator, the radix index, and finding a hit."""
