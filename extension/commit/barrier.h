/*
 * barrier.h
 *		The read barrier: no event is handed out before it is durable.
 */
#ifndef EVENTLOOM_BARRIER_H
#define EVENTLOOM_BARRIER_H

/*
 * The newest of the events that one call hands out. A tenant's events commit
 * in offset order, so when that one is durable they all are. Start it zeroed.
 */
typedef struct Barrier
{
	int64 tenant_offset;
	TransactionId writer;
} Barrier;

extern void barrier_include(Barrier *barrier, int64 tenant_offset, TransactionId writer);

/*
 * Returns when the commit of `writer` is flushed, and on the synchronous
 * standbys if this session's synchronous_commit asks for them. Raises an error
 * if the wait is cancelled. Any value is safe, however old, and so is none.
 */
extern void barrier_wait(TransactionId writer);

#endif
