/*
 * metadata.h
 *		The metadata that set_metadata gives to every event of a transaction.
 */
#ifndef EVENTLOOM_METADATA_H
#define EVENTLOOM_METADATA_H

#include "log/command.h"

#define METADATA_SETTING "eventloom.metadata"

extern void metadata_init(void);

/* As JSON text; empty if there is none. Valid until it is set again. */
extern const char *metadata_current(void);

/* Takes such a text, for the rest of the transaction. */
extern void metadata_set(const char *metadata);

/*
 * Adds the keys that lead back to an event. Until the caller leaves its level of
 * settings, set_metadata keeps them.
 */
extern void metadata_trace(const Event *cause);

/* Adds the keys of such a text to each event that lacks them. */
extern void metadata_apply(AppendCommand *command, const char *metadata);

#endif
