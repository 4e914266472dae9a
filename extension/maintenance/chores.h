/*
 * chores.h
 *		Maintenance in a database's first background worker, between its rounds.
 */
#ifndef EVENTLOOM_CHORES_H
#define EVENTLOOM_CHORES_H

#include "datatype/timestamp.h"

extern void chores_init(void);

/* These are the two parts of a WorkerChores. */
extern bool chores_are_needed(bool woken);
extern TimestampTz chores_do_some(void);

#endif
