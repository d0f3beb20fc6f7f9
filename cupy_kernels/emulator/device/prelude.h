// Everything that NVRTC declares before the first line of a kernel. Precompiled once.
#ifndef CK_EMULATOR
#define CK_EMULATOR 1

#include "interface.h"
#include "language.h"
#include "vectors.h"
#include "integers.h"
#include "real_math.h"
#include "narrow_floats.h"
#include "narrow_math.h"
#include "cooperation.h"
#include "atomics.h"

#endif
