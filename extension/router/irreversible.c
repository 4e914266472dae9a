/*
 * irreversible.c
 *		SQL: the warning that a rollback will not undo what another database has committed.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/builtins.h"

#include "base/call.h"

PG_FUNCTION_INFO_V1(eventloom_warn_irreversible);

/* _warn_irreversible(what). A block with an exception handler counts as a transaction block. */
Datum
eventloom_warn_irreversible(PG_FUNCTION_ARGS)
{
	char *what = TextDatumGetCString(call_required(fcinfo, 0, "what"));

	if (IsTransactionBlock())
		ereport(WARNING,
				(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION), errmsg("%s cannot be rolled back", what),
				 errdetail("It commits in another database. A rollback here would only remove the "
						   "router's record of it."),
				 errhint("Call it outside a transaction block.")));
	PG_RETURN_VOID();
}
