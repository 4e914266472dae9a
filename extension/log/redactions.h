/*
 * redactions.h
 *		What retries and snapshots must know of redactions. erasure/redact.c makes them.
 */
#ifndef EVENTLOOM_REDACTIONS_H
#define EVENTLOOM_REDACTIONS_H

#include "nodes/pg_list.h"

#include "store/event_reader.h"

/* What the marks say of one event. */
typedef struct Redacted
{
	bool is_redacted;
	List *pointers;
} Redacted;

/* One for each of `count` offsets. It reads all of the tenant's marks. */
extern Redacted *redactions_find(EventReader *reader, int64 first_offset, int count);

#endif
