/*
 * options.h
 *		The columns that a capture names in its trigger's arguments.
 */
#ifndef EVENTLOOM_OPTIONS_H
#define EVENTLOOM_OPTIONS_H

#include "nodes/pg_list.h"

typedef enum CaptureArgument
{
	ARGUMENT_PREFIX,
	ARGUMENT_TENANT_COLUMN,
	ARGUMENT_KEY_COLUMNS,
	ARGUMENT_EXCLUDED_COLUMNS,
	CAPTURE_ARGUMENTS
} CaptureArgument;

/* The excluded columns as String nodes; none if the table is not captured. */
extern List *options_excluded(Oid table);

/* Has the table's capture, if any, follow a column that was just renamed. Not its partitions'. */
extern void options_rename_column(Oid table, const char *old_name, const char *new_name);

#endif
