"""The structs and constants of ``scheduler/state.h``, for ctypes."""

from ctypes import Structure, c_char, c_int, c_size_t, c_uint, c_void_p

MAX_THREADS = 1024
MAX_FRAMES = 24
FINISHED, FAULTED, INTERRUPTED = range(3)

Index = c_uint * 3


class Region(Structure):
    _fields_ = (("start", c_size_t), ("size", c_size_t))


class Launch(Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("arguments", c_void_p),
        ("argument_sizes", c_void_p),
        ("grid", Index),
        ("block", Index),
        ("global_regions", c_void_p),
        ("global_count", c_size_t),
        ("shared_regions", c_void_p),
        ("shared_count", c_size_t),
        ("code", Region),
        ("flushes_subnormals", c_int),
    )


class Backtrace(Structure):
    _fields_ = (("thread", Index), ("depth", c_uint), ("frames", c_size_t * MAX_FRAMES))


class Fault(Structure):
    _fields_ = (
        ("message", c_char * 512),
        ("other_role", c_char * 256),
        ("block", Index),
        ("has_address", c_int),
        ("address", c_size_t),
        ("culprit", Backtrace),
        ("other", Backtrace),
    )
