/*
 * command.h
 *		A command to append, and how it is built from a caller's JSON.
 *
 * Everything is parsed and validated here, before any lock is taken.
 */
#ifndef EVENTLOOM_COMMAND_H
#define EVENTLOOM_COMMAND_H

#include "log/expected.h"
#include "log/query.h"

#define MAX_APPEND_EVENTS 100000

/* A stream's share of a command: the next `event_count` of its events, possibly none. */
typedef struct AppendEntry
{
	text *stream;
	ExpectedVersion expected;
	int event_count;
	struct AppendEntry *previous; /* an earlier entry for the same stream */
	int64 version_after;		  /* set by the append */
} AppendEntry;

typedef struct AppendCommand
{
	text *tenant;
	text *append_id;			/* or NULL */
	AppendCondition *condition; /* or NULL */
	AppendEntry *entries;
	int entry_count;
	Event *events; /* the caller's part: type, data, metadata, tags */
	int event_count;
	bool erasing; /* the mark of an erasure or a redaction, which a suspended tenant takes too */
	bool captured;
} AppendCommand;

/* Each of these fills in entries and events of a zeroed command. */
extern void command_parse_events(AppendCommand *command, text *stream, ExpectedVersion expected,
								 Jsonb *events, const Place *place);
extern void command_parse_appends(AppendCommand *command, Jsonb *appends, const Place *place);

/* One event with empty metadata and tags, and data too if NULL. It may be a mark. */
extern void command_single_event(AppendCommand *command, text *stream, ExpectedVersion expected,
								 text *type, Jsonb *data);

/* Gives all of the command's events to one stream. */
extern void command_set_only_entry(AppendCommand *command, text *stream, ExpectedVersion expected);

/* Up to MAX_TAGS tags, as a text[]. */
extern Datum command_tag_array(text **tags, int count);

#endif
