/*
 * locks.h
 *		Locks on projections.
 */
#ifndef EVENTLOOM_LOCKS_H
#define EVENTLOOM_LOCKS_H

/* As _share_projection in checkpoints.sql. */
extern bool locks_share_projection(const text *name, int32 version, bool wait);

#endif
