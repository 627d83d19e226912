"""Arrays of ints, and every loop over them. A compiled build runs the loops as C."""
