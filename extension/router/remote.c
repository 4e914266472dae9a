/*
 * remote.c
 *		SQL: eventloom_router's conversation with another database.
 *
 * It uses a named dblink connection with an administrator's rights there. Any
 * role could use that connection by its name, so it must not outlive the call.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/call.h"
#include "base/subtransaction.h"
#include "store/privileged.h"

PG_FUNCTION_INFO_V1(eventloom_remote);

typedef struct Conversation
{
	const Argument *arguments;
	Rows rows;
} Conversation;

static void
converse(void *state)
{
	static Statement query = {"SELECT * FROM eventloom_router._converse($1, $2, $3)"};
	Conversation *conversation = state;

	privileged_rows(&query, conversation->arguments, call_add_row, &conversation->rows);
}

/* _remote(connection, commands, query) */
Datum
eventloom_remote(PG_FUNCTION_ARGS)
{
	static Statement hang_up = {"SELECT eventloom_router._hang_up() IS NULL"};
	Conversation conversation = {ARGUMENTS({TEXTOID, PG_GETARG_DATUM(0), PG_ARGISNULL(0)},
										   {TEXTARRAYOID, PG_GETARG_DATUM(1), PG_ARGISNULL(1)},
										   {TEXTOID, PG_GETARG_DATUM(2), PG_ARGISNULL(2)})};
	ErrorData *error;

	call_begin_rows(&conversation.rows, fcinfo, 1);
	error = subtransaction_try(converse, &conversation);

	HOLD_CANCEL_INTERRUPTS();
	(void) privileged_value(&hang_up, NULL);
	RESUME_CANCEL_INTERRUPTS();

	if (error != NULL)
		ReThrowError(error);
	return call_end_rows(&conversation.rows);
}
