/*
 * old_readers.h
 *		Reports commits to the read barrier of the 0.1.0 library.
 */
#ifndef EVENTLOOM_OLD_READERS_H
#define EVENTLOOM_OLD_READERS_H

#include "access/xlogdefs.h"

extern void old_readers_init(void);

/* Call it before the commit. Returns false if there is no shared memory to report in. */
extern bool old_readers_attach(void);

/* Call it after the commit, if that succeeded. */
extern void old_readers_report_commit(TransactionId writer, XLogRecPtr commit_end);

#endif
