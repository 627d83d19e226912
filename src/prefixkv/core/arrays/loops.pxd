# The C types in `loops.py`. Cython infers the rest.

cimport cython

from prefixkv.core.arrays cimport views
from prefixkv.core.arrays.views cimport Int32s

ctypedef Py_ssize_t Size

@cython.locals(at=Size, value=cython.longlong)
cpdef pack(list items)

@cython.locals(at=Size)
cpdef pack_rows(list rows)

cpdef without(ints, int value)

cpdef add(counts, ids, int amount, int limit)

cpdef subtract(counts, ids, int amount, stack, Size depth)

cpdef take(numbers, indices)

cpdef put(numbers, indices, values, Size addend)

@cython.locals(num_groups=Size, height=Size, width=Size)
cpdef copy_columns(dense, Size row, ids, Size first, Size end, num_written)

@cython.locals(num_groups=Size, height=Size, width=Size, few=Size)
cpdef copy_rows(dense, Size first_row, list tables, num_written)

cdef _copy_columns(Int32s out, Size num_groups, Size height, Size width, Size row, Int32s ids, Size first, Size end)
