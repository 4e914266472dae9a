/*
 * pass.c
 *		A pass of maintenance, as a series of short transactions. steps.sql has the steps.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "base/sqlstate.h"
#include "base/subtransaction.h"
#include "maintenance/pass.h"
#include "projections/turn.h"
#include "store/privileged.h"

/* While others write, a step is followed by a rest of this many times its length. */
#define REST_FACTOR 4
#define LONGEST_REST_MILLISECONDS 1000

/* More transactions than this during a step are not its own. */
#define OWN_TRANSACTIONS 4

static void
keep_step(void *state, Datum *values, bool *nulls)
{
	Pass *pass = state;

	strlcpy(pass->task, nulls[0] ? "" : TextDatumGetCString(values[0]), sizeof(pass->task));
	strlcpy(pass->place, nulls[1] ? "" : TextDatumGetCString(values[1]), sizeof(pass->place));
	pass->has_place = !nulls[1];
	pass->archived += DatumGetInt64(values[2]);
	pass->removed += DatumGetInt64(values[3]);
}

static void
confirm(const Pass *pass)
{
	static Statement statement = {"SELECT eventloom._confirm_step($1)"};

	privileged_value(&statement, ARGUMENTS(TEXT_ARGUMENT(cstring_to_text(pass->tenant))));
}

static void
work(void *state)
{
	static Statement step = {"SELECT * FROM eventloom._maintenance_step($1, $2, $3)"};
	Pass *pass = state;
	int64 archived = pass->archived;
	int64 removed = pass->removed;

	/* A step that has to be undone leaves dead rows, so it waits until the tenant is free. */
	if (pass->is_blocked)
	{
		confirm(pass);
		return;
	}
	privileged_rows(&step,
					ARGUMENTS(TEXT_ARGUMENT(cstring_to_text(pass->tenant)),
							  TEXT_ARGUMENT(cstring_to_text(pass->task)),
							  TEXT_ARGUMENT(pass->has_place ? cstring_to_text(pass->place) : NULL)),
					keep_step, pass);
	if (pass->archived == archived && pass->removed == removed)
		return;

	/* Otherwise the tenant's next append would have to write all of this step's WAL. */
	XLogFlush(XactLastRecEnd);
	confirm(pass);
}

static bool
find_tenant(Pass *pass)
{
	static Statement next = {"SELECT eventloom._next_maintained($1, $2)"};
	NullableDatum tenant = {.isnull = true};

	if (pass->set_by != 0)
		tenant = privileged_value(&next, ARGUMENTS(TEXT_ARGUMENT(cstring_to_text(pass->tenant)),
												   TIME_ARGUMENT(pass->set_by)));
	if (tenant.isnull)
		return false;
	text_to_cstring_buffer(DatumGetTextPP(tenant.value), pass->tenant, sizeof(pass->tenant));
	strlcpy(pass->task, "rules", sizeof(pass->task));
	pass->has_place = false;
	return true;
}

static bool
met_lock(const ErrorData *error)
{
	return error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ||
		   error->sqlerrcode == ERRCODE_T_R_DEADLOCK_DETECTED ||
		   error->sqlerrcode == ERRCODE_T_R_SERIALIZATION_FAILURE;
}

static ErrorData *
try_step(Pass *pass, MemoryContext caller)
{
	Pass after = *pass;
	ErrorData *error = subtransaction_try(work, &after);
	ErrorData *copy;

	if (error == NULL)
	{
		/* The tenant may be free while the step still meets the lock of a row. */
		*pass = after;
		if (!pass->is_blocked)
			pass->blocked_since = 0;
		pass->is_blocked = false;
		return NULL;
	}
	if (error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);
	pass->is_blocked = met_lock(error);
	if (pass->is_blocked)
	{
		if (pass->blocked_since == 0)
			pass->blocked_since = GetCurrentTimestamp();
		return NULL;
	}
	pass->task[0] = '\0';
	pass->blocked_since = 0;

	/* A tenant that has been deleted or moved meanwhile has no rules here. */
	if (error->sqlerrcode == ERRCODE_TENANT_NOT_ACTIVE && pass->set_by != 0)
		return NULL;
	copy = MemoryContextAllocZero(caller, sizeof(ErrorData));
	*copy = (ErrorData){
		.elevel = ERROR,
		.sqlerrcode = error->sqlerrcode,
		.message = MemoryContextStrdup(caller, error->message),
		.detail = error->detail != NULL ? MemoryContextStrdup(caller, error->detail) : NULL,
		.hint = error->hint != NULL ? MemoryContextStrdup(caller, error->hint) : NULL};
	return copy;
}

ErrorData *
pass_step(Pass *pass)
{
	MemoryContext caller = CurrentMemoryContext;
	TimestampTz start = GetCurrentTimestamp();
	uint64 first_transaction = U64FromFullTransactionId(ReadNextFullTransactionId());
	int64 done = pass->archived + pass->removed;
	ErrorData *error = NULL;
	int64 length;

	CHECK_FOR_INTERRUPTS();
	turn_begin();
	pass->is_over = !turn_lock_extension() || (pass->task[0] == '\0' && !find_tenant(pass));
	if (!pass->is_over)
	{
		set_config_option("synchronous_commit", "off", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL,
						  true, 0, false);
		error = try_step(pass, caller);
	}
	turn_commit();

	length = GetCurrentTimestamp() - start;
	pass->rest = 0;
	if (pass->archived + pass->removed == done)
		pass->idle_microseconds += pass->blocked_since == 0 ? length : 0;
	else if (U64FromFullTransactionId(ReadNextFullTransactionId()) - first_transaction >
			 OWN_TRANSACTIONS)
		pass->rest = (long) Min(REST_FACTOR * length / 1000, LONGEST_REST_MILLISECONDS);
	return error;
}

bool
pass_gives_up(Pass *pass, int milliseconds)
{
	if (!pass->is_blocked ||
		!TimestampDifferenceExceeds(pass->blocked_since, GetCurrentTimestamp(), milliseconds))
		return false;
	pass->task[0] = '\0';
	pass->is_blocked = false;
	pass->blocked_since = 0;
	return true;
}
