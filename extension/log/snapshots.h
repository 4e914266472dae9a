/*
 * snapshots.h
 *		Reads the saved states of streams.
 */
#ifndef EVENTLOOM_SNAPSHOTS_H
#define EVENTLOOM_SNAPSHOTS_H

#include "utils/snapshot.h"

/* Returns the state, a jsonb, and sets the version that it is of; or 0 if there is none. */
extern Datum snapshots_find(const text *tenant, const text *stream, int32 schema_version,
							Snapshot visibility, int64 *stream_version);

#endif
