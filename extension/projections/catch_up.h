/*
 * catch_up.h
 *		Takes turns until the work that was there at the start is done.
 */
#ifndef EVENTLOOM_CATCH_UP_H
#define EVENTLOOM_CATCH_UP_H

typedef struct CatchUp
{
	const text *name; /* of the one projection to run; NULL for all, and the timers */
	int32 version;
	const text *tenant; /* the only one; or NULL */

	/* If set, it is called between turns, with the checkpoint. */
	void (*report)(void *state, int64 reached);
	void *state;
} CatchUp;

/*
 * Returns when every event committed before the call is handled or parked, or its projection
 * is paused or stuck. It makes its own transactions (turn.h).
 */
extern void catch_up(const CatchUp *request);

#endif
