/*
 * narrowing.h
 *		Runs a handler as far as it will go, and finds the event at which it fails.
 */
#ifndef EVENTLOOM_NARROWING_H
#define EVENTLOOM_NARROWING_H

#include "commit/visit.h"
#include "projections/handler.h"

/*
 * Keeps the work up to run->reached. Returns the error of the event after that, or NULL:
 * then the run has come to its end or its deadline, or the visit has given way.
 */
extern ErrorData *narrowing_run(HandlerRun *run, Visit *visit);

#endif
