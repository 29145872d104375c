// The passes that this kernel runs.
#pragma once
#include "config.h"
#if ADJOINT && ONE_CLOCK
#include "lockstep_adjoint.h"
#elif ADJOINT
#include "adjoint.h"
#elif REGROUPS && REVERSIBLE
#include "regroup.h"
#elif REVERSIBLE
#include "reverse.h"
#elif REGROUPS
#include "stream.h"
#elif ONE_CLOCK
#include "lockstep.h"
#else
#include "stepper.h"
#endif
