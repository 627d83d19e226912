# The C types in `loops.py`. Cython infers the rest.

cimport cython

from prefixkv.core.arrays cimport views

ctypedef Py_ssize_t Size

cdef object _LONG, _TOKEN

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

cpdef take(numbers, indices)

cpdef put(numbers, indices, values, Size addend)
