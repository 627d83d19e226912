# The C types in `table_loops.py`. Cython infers the rest.

cimport cython
from numpy cimport ndarray

from prefixkv.core.arrays cimport views

ctypedef Py_ssize_t Size

cdef object _BLOCK

@cython.locals(group=Size)
cpdef take_out(ids, Size num_groups, list groups, Size first, Size end)

cpdef find_with_count(ids, Size num_groups, list groups, Size first, Size end, counts, int wanted, Size limit)

cpdef take_out_at(ids, cells)

cpdef copy_table(ids, Size width)

@cython.locals(few=Size)
cpdef copy_rows(ndarray dense, Size first_row, list tables, num_written)

@cython.locals(few=Size, row=Size, first=Size, end=Size)
cpdef patch_rows(ndarray dense, list changes, dict rows, num_written)
