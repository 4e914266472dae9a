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
#include "router/remote.h"
#include "store/privileged.h"

PG_FUNCTION_INFO_V1(eventloom_remote);

#define MAX_ARGUMENTS 4

typedef struct Conversation
{
	Statement *statement;
	Argument arguments[MAX_ARGUMENTS + 1];
	Rows rows;
} Conversation;

void
remote_converse(void (*work)(void *state), void *state)
{
	static Statement hang_up = {"SELECT eventloom_router._hang_up() IS NULL"};
	ErrorData *error = subtransaction_try(work, state);

	HOLD_CANCEL_INTERRUPTS();
	(void) privileged_value(&hang_up, NULL);
	RESUME_CANCEL_INTERRUPTS();
	if (error != NULL)
		ReThrowError(error);
}

static void
converse(void *state)
{
	Conversation *conversation = state;

	privileged_rows(conversation->statement, conversation->arguments, call_add_row,
					&conversation->rows);
}

/* _remote(server, address, commands, query). 0.1.0 has a connection string for the first two. */
Datum
eventloom_remote(PG_FUNCTION_ARGS)
{
	static Statement query = {"SELECT * FROM eventloom_router._converse($1, $2, $3, $4)"};
	static Statement old_query = {"SELECT * FROM eventloom_router._converse($1, $2, $3)"};
	int count = Min(PG_NARGS(), MAX_ARGUMENTS);
	Conversation conversation = {count == MAX_ARGUMENTS ? &query : &old_query};

	for (int i = 0; i < count; i++)
		conversation.arguments[i] = (Argument){i == count - 2 ? TEXTARRAYOID : TEXTOID,
											   PG_GETARG_DATUM(i), PG_ARGISNULL(i)};
	call_begin_rows(&conversation.rows, fcinfo, 1);
	remote_converse(converse, &conversation);
	return call_end_rows(&conversation.rows);
}
