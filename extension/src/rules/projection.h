/*
 * projection.h
 *		What the module and the append path need from projections.
 */
#ifndef EVENTLOOM_PROJECTION_H
#define EVENTLOOM_PROJECTION_H

#include "storage/event.h"

extern void projection_init(void);

/* Runs the inline projections on events just stored, under their tenant's lock. */
extern void projection_run_inline(const Event *events, int count);

#endif
