/*
 * finder.h
 *		Keeps a list of the agenda complete, and adds the work that has become due.
 */
#ifndef EVENTLOOM_FINDER_H
#define EVENTLOOM_FINDER_H

#include "commit/agenda.h"
#include "projections/projections.h"

typedef struct Finding
{
	AgendaKey key;
	bool complete;
	int length;
	TimestampTz next_time; /* when to come again, at the latest */
} Finding;

/* In all of these, a NULL projection stands for the timers. They need a transaction. */

/* Makes sure that the list exists, so that it gets posts and wakes those who wait for it. */
extern ListState finder_open(const Projection *projection);

/* `insist`: sweep now if the list is incomplete, however recent the last sweep is. */
extern Finding finder_update(const Projection *projection, bool insist);

/* From the tables, not the list: the tenants, as text, with work that is due by then. */
extern List *finder_tenants(const Projection *projection, TimestampTz due_by);

extern void finder_init(void);

#endif
