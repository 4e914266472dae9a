/*
 * privileged.c
 *		Calls the schema's internal SQL functions with the extension's rights.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/snapmgr.h"

#include "store/catalog.h"
#include "store/privileged.h"

typedef struct Receiver
{
	DestReceiver methods;
	RowCallback callback;
	void *state;
	MemoryContext memory;
} Receiver;

static bool
receive_row(TupleTableSlot *row, DestReceiver *self)
{
	Receiver *receiver = (Receiver *) self;
	MemoryContext executor;

	slot_getallattrs(row);
	executor = MemoryContextSwitchTo(receiver->memory);
	receiver->callback(receiver->state, row->tts_values, row->tts_isnull);

	/* The row ends with the query, and on a 32-bit build even a bigint points into it. */
	if (receiver->callback == privileged_keep_value && !row->tts_isnull[0])
		((NullableDatum *) receiver->state)->value =
			datumCopy(row->tts_values[0], TupleDescAttr(row->tts_tupleDescriptor, 0)->attbyval,
					  TupleDescAttr(row->tts_tupleDescriptor, 0)->attlen);
	MemoryContextSwitchTo(executor);
	return true;
}

static ParamListInfo
bind_arguments(Statement *statement, const Argument *arguments)
{
	ParamListInfo parameters;
	Oid types[FUNC_MAX_ARGS];
	int count = 0;

	while (arguments != NULL && OidIsValid(arguments[count].type))
		count++;
	parameters = makeParamList(count);
	for (int i = 0; i < count; i++)
	{
		types[i] = arguments[i].type;
		parameters->params[i] =
			(ParamExternData){arguments[i].value, arguments[i].null, PARAM_FLAG_CONST, types[i]};
	}
	if (statement->plan == NULL)
	{
		SPIPlanPtr plan =
			SPI_prepare_cursor(statement->query, count, types, CURSOR_OPT_GENERIC_PLAN);

		SPI_keepplan(plan);
		statement->plan = plan;
	}
	return parameters;
}

static void
execute(Statement *statement, const Argument *arguments, RowCallback callback, void *state,
		bool read_only)
{
	Receiver receiver = {*None_Receiver, callback, state, CurrentMemoryContext};
	SPIExecuteOptions options = {.dest = &receiver.methods, .read_only = read_only};
	Oid caller;
	int context;
	int setting_level;

	/* Refuses a schema that this library does not know. */
	(void) catalog_storage_format();
	receiver.methods.receiveSlot = receive_row;

	/* After an error, the abort of the transaction or subtransaction restores the caller. */
	GetUserIdAndSecContext(&caller, &context);
	SetUserIdAndSecContext(BOOTSTRAP_SUPERUSERID, context | SECURITY_LOCAL_USERID_CHANGE);
	setting_level = NewGUCNestLevel();
	set_config_option("search_path", "pg_catalog, pg_temp", PGC_USERSET, PGC_S_SESSION,
					  GUC_ACTION_SAVE, true, 0, false);
	SPI_connect();
	options.params = bind_arguments(statement, arguments);
	SPI_execute_plan_extended(statement->plan, &options);
	SPI_finish();
	AtEOXact_GUC(true, setting_level);
	SetUserIdAndSecContext(caller, context);
}

void
privileged_rows(Statement *statement, const Argument *arguments, RowCallback callback, void *state)
{
	execute(statement, arguments, callback, state, false);
}

void
privileged_latest_rows(Statement *statement, const Argument *arguments, RowCallback callback,
					   void *state)
{
	CommandCounterIncrement();
	PushActiveSnapshot(GetLatestSnapshot());
	execute(statement, arguments, callback, state, true);
	PopActiveSnapshot();
}

void
privileged_keep_value(void *result, Datum *values, bool *nulls)
{
	*(NullableDatum *) result = (NullableDatum){values[0], nulls[0]};
}

NullableDatum
privileged_value(Statement *statement, const Argument *arguments)
{
	NullableDatum result = {.isnull = true};

	privileged_rows(statement, arguments, privileged_keep_value, &result);
	return result;
}
