/*
 * state.h
 *		A group's state in one tenant, as a claim reads and replaces it. README.md has the method.
 */
#ifndef EVENTLOOM_GROUP_STATE_H
#define EVENTLOOM_GROUP_STATE_H

#include "base/name_map.h"
#include "projections/projections.h"
#include "store/privileged.h"

/* An event. In a lane, `tenant_offset` may be lower than the event's, and the attempts have ended.
 */
typedef struct Mark
{
	text *stream;
	int64 stream_version;
	int64 tenant_offset;
	int32 attempts;
} Mark;

/* One that is in flight, has a lane, or is being claimed. */
typedef struct Stream
{
	Mark lane; /* its name is always set */
	bool has_lane;
	bool in_flight; /* in an earlier claim */
} Stream;

typedef struct GroupState
{
	const text *tenant;
	const Projection *projection;
	bool is_paused;
	int64 token; /* 0 before the first claim */
	int64 passed;
	List *claims;
	NameMap *streams;
	List *lanes; /* of Stream; some may have lost theirs */
	bool has_held;
	bool changed;
	TimestampTz next_time; /* when a lease ends, or a held stream that was due may be free */
} GroupState;

/*
 * Locks the checkpoint, and reads the state. Expired claims become lanes, and so do up to
 * `most` held streams that are due. False if someone else has the checkpoint.
 */
extern bool state_open(GroupState *state, const text *tenant, const Projection *projection,
					   int most);

/* Finds or adds a stream. The name is copied. */
extern Stream *state_stream(GroupState *state, const text *name);

/* Has a stream's lane begin at this event. */
extern void state_set_lane(GroupState *state, const Mark *mark);

/* Replaces the state, with a new claim if there are events. */
extern void state_save(GroupState *state, int64 token, Argument lease, const Mark *events,
					   int count);

#endif
