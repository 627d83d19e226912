"""What goes when the pool is full."""
