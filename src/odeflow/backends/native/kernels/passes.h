// The passes that this kernel runs.
#pragma once
#include "config.h"
#if ADJOINT
#include "adjoint.h"
#elif REGROUPS && REVERSIBLE
#include "regroup.h"
#elif REVERSIBLE
#include "reverse.h"
#elif REGROUPS
#include "stream.h"
#else
#include "stepper.h"
#endif
