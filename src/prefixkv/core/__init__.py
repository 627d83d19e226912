"""The block manager. Private: import its public names from `prefixkv`."""
