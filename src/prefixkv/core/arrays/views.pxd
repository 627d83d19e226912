# What Cython uses in place of `views.py`.
#
# Its own way to a typed view takes longer than most of our loops. These views borrow the memory instead, and own
# nothing. Each index is still checked against their length.

cimport numpy as np
from cpython.array cimport array, clone
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.object cimport Py_SIZE
from libc.string cimport memcpy

ctypedef int[::1] Int32s
ctypedef long long[::1] Int64s

cdef extern from *:
    """
    #define point_at(view, start, count) ((view).data = (char *)(start), (view).shape[0] = (count))
    #ifdef __GNUC__  /* A view is a large struct, which only inlining keeps in registers. */
    #undef CYTHON_INLINE
    #define CYTHON_INLINE inline __attribute__((always_inline))
    #endif
    """
    void point_at(...)


cdef inline int start() except -1:
    return np.import_array()


cdef inline bint is_compiled() noexcept:
    return True


cdef inline np.ndarray empty(np.npy_intp count, np.dtype dtype):
    return np.PyArray_EMPTY(1, &count, dtype.type_num, 0)


cdef inline np.ndarray contiguous(items, np.dtype dtype):
    if np.PyArray_CheckExact(items) and np.PyArray_TYPE(items) == dtype.type_num and np.PyArray_ISCARRAY_RO(items):
        return items
    return np.PyArray_FROM_OTF(items, dtype.type_num, np.NPY_ARRAY_IN_ARRAY | np.NPY_ARRAY_FORCECAST)


cdef inline Py_ssize_t count_items(items, int size) except -1:
    if type(items) is array and (<array>items).ob_descr.itemsize == size:
        return Py_SIZE(items)
    if type(items) is memoryview and PyMemoryView_GET_BUFFER(items).itemsize == size:
        return PyMemoryView_GET_BUFFER(items).len // size
    if np.PyArray_Check(items) and np.PyArray_ITEMSIZE(items) == size and np.PyArray_IS_C_CONTIGUOUS(items):
        return np.PyArray_SIZE(items)
    raise TypeError("expected a contiguous array of ints of another size")


cdef inline void *memory(items) noexcept:
    if type(items) is array:
        return (<array>items).data.as_voidptr
    return PyMemoryView_GET_BUFFER(items).buf if type(items) is memoryview else np.PyArray_DATA(<np.ndarray>items)


cdef inline Int32s int32s(items):
    cdef Py_ssize_t count = count_items(items, 4)
    cdef Int32s view = None
    point_at(view, memory(items), count)
    return view


cdef inline Int64s int64s(items):
    cdef Py_ssize_t count = count_items(items, 8)
    cdef Int64s view = None
    point_at(view, memory(items), count)
    return view


cdef inline Int32s flat_int32s(items):
    return int32s(items)


cdef inline int check_range(Py_ssize_t start, Py_ssize_t count, Py_ssize_t length) except -1:
    if start < 0 or count < 0 or start + count > length:
        raise IndexError("a range is outside its array")
    return 0


cdef inline int count_up(Int64s out, Py_ssize_t at, long long first, Py_ssize_t count) except -1:
    check_range(at, count, out.shape[0])
    cdef long long *items = &out[at] if count else NULL
    for offset in range(count):
        items[offset] = first + offset
    return 0


cdef inline int widen(Int64s out, Py_ssize_t at, source, Py_ssize_t start, Py_ssize_t count) except -1:
    check_range(at, count, out.shape[0])
    check_range(start, count, count_items(source, 4))
    cdef long long *items = &out[at] if count else NULL
    cdef int *narrow = <int *>memory(source) + start
    for offset in range(count):
        items[offset] = narrow[offset]
    return 0


cdef inline array zeros(array like, Py_ssize_t count):
    return clone(like, count, True)


cdef inline np.ndarray as_dense_table(ids, Py_ssize_t width):
    if width > count_items(ids, 4):
        raise IndexError("a table is too short")
    cdef np.npy_intp[3] shape = [1, 1, width]
    cdef np.ndarray table = np.PyArray_EMPTY(3, shape, np.NPY_INT32, 0)
    memcpy(np.PyArray_DATA(table), memory(ids), 4 * width)
    return table
