/*
 * retry.h
 *		Retries: an append id names one command in one tenant.
 */
#ifndef EVENTLOOM_RETRY_H
#define EVENTLOOM_RETRY_H

#include "log/command.h"

/*
 * Returns false if the command's append id is new. If it names this command,
 * replaces the command's events by the stored ones and returns true. If it
 * names another, raises LM002. The caller holds the tenant's lock.
 */
extern bool retry_find(EventReader *reader, AppendCommand *command);

/* Raises LM002 unless two commands, each for one stream and neither stored, are the same. */
extern void retry_require_same(const AppendCommand *earlier, const AppendCommand *command);

#endif
