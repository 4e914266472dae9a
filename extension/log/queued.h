/*
 * queued.h
 *		A command that waits for the commit, and its form as bytes.
 */
#ifndef EVENTLOOM_QUEUED_H
#define EVENTLOOM_QUEUED_H

#include "lib/stringinfo.h"

#include "log/author.h"
#include "log/command.h"

/* Asked just before the command is stored, and may lock its tenant. False drops the command. */
typedef bool (*QueuedFilter)(const AppendCommand *command, const char *subject);

typedef struct Queued
{
	AppendCommand command; /* for one stream, with no condition */
	Author author;
	QueuedFilter filter; /* or NULL */
	const char *subject; /* for the filter: the captured table, or NULL */
} Queued;

/* The bytes have all but the tenant, and mean something only in this process. */
extern void queued_encode(const Queued *queued, StringInfo bytes);

/* The result points into the bytes, which must be aligned as palloc aligns. */
extern void queued_decode(Queued *queued, text *tenant, char *bytes);

#endif
