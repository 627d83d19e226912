# The C types in `loops.py`. Cython infers the rest.

cimport cython
from numpy cimport ndarray

from prefixkv.core.arrays cimport views

ctypedef Py_ssize_t Size

cdef object _BLOCK, _LONG, _TOKEN

@cython.locals(at=Size, value=cython.longlong)
cpdef pack(list items)

@cython.locals(at=Size)
cpdef pack_rows(list rows)

@cython.locals(at=Size)
cpdef pack_longs(list items)

cpdef attributes(list items, str name)

cpdef without(ints, int value)

cpdef add(counts, ids, int amount, int limit)

cpdef subtract(counts, ids, int amount, stack, Size depth)

@cython.locals(group=Size)
cpdef take_out(ids, Size num_groups, list groups, Size first, Size end)

cpdef find_with_count(ids, Size num_groups, list groups, Size first, Size end, counts, int wanted, Size limit)

cpdef take_out_at(ids, cells)

cpdef take(numbers, indices)

cpdef put(numbers, indices, values, Size addend)

cpdef copy_table(ids, Size width)

@cython.locals(few=Size)
cpdef copy_rows(ndarray dense, Size first_row, list tables, num_written)

@cython.locals(few=Size, row=Size, first=Size, end=Size)
cpdef patch_rows(ndarray dense, list changes, dict rows, num_written)
