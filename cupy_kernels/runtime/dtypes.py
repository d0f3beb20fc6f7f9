"""Element types, under the names that NumPy, CuPy and torch share."""

C_TYPE = {
    "float32": "float",
    "float64": "double",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
}

ITEMSIZE = {
    name: 1 if name == "bool" else int("".join(filter(str.isdigit, name))) // 8 for name in C_TYPE
}

FLOATS = ("float32", "float64", "float16", "bfloat16")


def compute_dtype(dtype: str) -> str:
    """Return the type that arithmetic on stored ``dtype`` is done in, as ``ck::Compute`` does."""
    return "float64" if dtype == "float64" else "float32"
