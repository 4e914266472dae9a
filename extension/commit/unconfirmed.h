/*
 * unconfirmed.h
 *		The commits that the synchronous standbys have not confirmed.
 */
#ifndef EVENTLOOM_UNCONFIRMED_H
#define EVENTLOOM_UNCONFIRMED_H

#include "access/xlogdefs.h"

/*
 * Reads some more of the WAL between the two positions. Returns false if there
 * is no more to read, or if it cannot be read.
 */
extern bool unconfirmed_read_more(XLogRecPtr confirmed, XLogRecPtr flushed);

/*
 * A position that covers the commit of `writer`, which must lie at or before
 * `flushed`. It is the closest that the WAL read so far allows.
 */
extern XLogRecPtr unconfirmed_position(TransactionId writer, XLogRecPtr confirmed,
									   XLogRecPtr flushed);

#endif
