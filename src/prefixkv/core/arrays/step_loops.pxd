# The C types in `step_loops.py`. Cython infers the rest.

cimport cython

from prefixkv.core.arrays cimport views

ctypedef Py_ssize_t Size
ctypedef long long Long

cdef object INT32, INT64, _LONG

@cython.locals(is_decode=cython.bint)
cpdef find_decodes(rows, row_numbers, caps)

@cython.locals(longest=Long, num_ready=Size, total=Size)
cpdef lay_out(rows, row_numbers, list tokens, starts, ends)

cpdef find_slots(tables, Size group, positions, query_start, Long size)

@cython.locals(at=Size)
cdef bint _are_consecutive(positions, query_start, Size count) except -1

cpdef mark_computed(rows, row_numbers, ends)

cpdef append_to_each(rows, row_numbers, list tokens, ids)

@cython.locals(is_whole=cython.bint)
cpdef find_accepted_lengths(rows, row_numbers, counts)

cpdef drop_drafts(rows, row_numbers, list tokens, lengths, Long lookahead, Long size)

cpdef clip_to_planned(rows, row_numbers, ends)

cpdef append_drafts(rows, row_numbers, list tokens, ids, bounds)
