/*
 * writers.h
 *		Who made each change of a captured table.
 */
#ifndef EVENTLOOM_WRITERS_H
#define EVENTLOOM_WRITERS_H

#include "access/htup.h"

#include "log/author.h"

typedef struct Writer
{
	Author author;		 /* in a foreign key's action, its role is the table's owner */
	Oid caller;			 /* the role outside any SECURITY DEFINER function or such action */
	text *tenant;		 /* in the author's scope, for a table without a tenant column; or NULL */
	text *caller_tenant; /* likewise */
	bool cascades;
} Writer;

/* The role that stands behind the current one, as a Writer's caller does. */
extern Oid writers_session_role(void);

/* Call it while a row is being changed. */
extern void writers_note(bool has_tenant_column);

/* Of a change of this transaction. NULL if the trigger is one of 0.1.0 that notes nothing. */
extern const Writer *writers_find(HeapTuple old_row, HeapTuple new_row);

#endif
