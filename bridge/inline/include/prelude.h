// Stands in for torch/extension.h and cuda_runtime.h in the host code of `load_inline`.
// A tensor is a reference to the Python object, and each operation on it is a call into Python.
// What is not a template is defined in runtime.cpp, which is built once.
#ifndef CK_PRELUDE
#define CK_PRELUDE

#include "standard.h"
#include "cuda_types.h"
#include "torch.cuh"
#include "values.h"
#include "tensor.h"
#include "conversions.h"
#include "aten_functions.h"
#include "helpers.h"
#include "checks.h"
#include "cuda_api.h"
#include "binding.h"

#endif
