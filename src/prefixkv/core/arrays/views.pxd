# Cython's own way to a typed view takes longer than most of our loops. These views borrow the memory instead, and own
# nothing. Each index is still checked against their length.

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer

ctypedef int[::1] Int32s
ctypedef long long[::1] Int64s
ctypedef unsigned char[::1] Flags

cdef extern from *:
    """
    #define point_at(view, buffer) ((view).data = (char *)(buffer).buf, (view).shape[0] = (buffer).len / (buffer).itemsize)
    """
    void point_at(...)


cdef inline bint is_compiled() noexcept:
    return True


cdef inline int find_memory(items, Py_buffer *buffer, Py_ssize_t item_size) except -1:
    PyObject_GetBuffer(items, buffer, PyBUF_SIMPLE)
    PyBuffer_Release(buffer)
    if buffer.itemsize != item_size:
        raise TypeError("an array has items of the wrong size")
    return 0


cdef inline Int32s int32s(items):
    cdef Py_buffer buffer
    cdef Int32s view = None
    find_memory(items, &buffer, 4)
    point_at(view, buffer)
    return view


cdef inline Int64s int64s(items):
    cdef Py_buffer buffer
    cdef Int64s view = None
    find_memory(items, &buffer, 8)
    point_at(view, buffer)
    return view


cdef inline Flags flags(items):
    cdef Py_buffer buffer
    cdef Flags view = None
    find_memory(items, &buffer, 1)
    point_at(view, buffer)
    return view


cdef inline Int32s flat_int32s(items):
    return int32s(items)
