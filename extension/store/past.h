/*
 * past.h
 *		What has left eventloom.events in one tenant: the archive, and the record of removals.
 *
 * Only event_reader.c and the writer of segments use it. An event that is returned is
 * valid until the next call that returns one.
 */
#ifndef EVENTLOOM_PAST_H
#define EVENTLOOM_PAST_H

#include "store/event.h"
#include "store/keys.h"
#include "store/segment.h"

typedef struct Past Past;

typedef struct LogStart
{
	int64 archived_through;
	int64 last_removed;
	TransactionId writer;
} LogStart;

/* The table that past_open begins with, or NULL in a schema without it. */
extern Relation past_open_starts(void);

/*
 * NULL if the tenant has none. With SnapshotSelf it shows the state of this moment, which
 * stays the latest for as long as the caller holds the tenant's lock.
 */
extern Past *past_open(Relation starts, const text *tenant, Snapshot snapshot);
extern void past_close(Past *past);

extern const LogStart *past_start(const Past *past);

/* A stream's last archived or last removed event, without its contents; or NULL. */
extern const Event *past_last_archived(Past *past, const text *stream);
extern const Event *past_last_removed(Past *past, const text *stream);

/* A copy of the first such stream's name that follows, or if inclusive equals, `name`; or NULL. */
extern text *past_stream_after(Past *past, const text *name, bool inclusive);

/* The archived event at an offset, or else the nearest one in the direction; or NULL. */
extern const Event *past_seek(Past *past, int64 offset, bool backward);

/* The archived event at an offset that a key has proposed. */
extern const Event *past_proposed(Past *past, int64 offset);

/* The segment that ends at an offset. */
extern Segment *past_segment(Past *past, int64 last_offset);

extern Cursor *past_keys(Past *past);

#endif
