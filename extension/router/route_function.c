/*
 * route_function.c
 *		Calls a function of eventloom's in another database.
 *
 * Values travel in binary form, which no setting on either side changes. The
 * other server converts text to this database's encoding before it commits, so
 * a character that has no equivalent fails the call whole. Every name in the
 * query is qualified. Arguments and columns go by name, so a later release there
 * may have more of both.
 */
#include "postgres.h"

#include "funcapi.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/compat.h"
#include "projections/consumer_roles.h"
#include "router/route_function.h"

typedef struct Column
{
	Oid type;
	Oid parameter;
	FmgrInfo receive;
} Column;

struct RemoteFunction
{
	int number;
	char *query;
	int argument_count;
	FmgrInfo send[MAX_ROUTED_ARGUMENTS];
	int column_count;
	Column columns[FLEXIBLE_ARRAY_MEMBER];
};

static void
describe_column(Column *column, Oid type)
{
	Oid receive;

	column->type = type;
	getTypeBinaryInputInfo(type, &receive, &column->parameter);
	fmgr_info_cxt(receive, &column->receive, TopMemoryContext);
}

/* What sets the value of such an argument; NULL if it is an ordinary one. */
static char *
setting_expression(const char *name, int position)
{
	if (strcmp(name, METADATA_ARGUMENT) == 0)
		return psprintf("eventloom.set_metadata($%d::pg_catalog.text::pg_catalog.jsonb)",
						position + 1);
	if (strcmp(name, ROLES_ARGUMENT) == 0)
		return psprintf("pg_catalog.set_config('" CALLER_ROLES_SETTING "', $%d, true)",
						position + 1);
	return NULL;
}

/* Scope and settings are set in an argument, because that is sure to come before the call. */
static char *
argument_expression(int count, char *const *names, const Oid *types, int position)
{
	char *value = psprintf("$%d::%s", position + 1, format_type_be_qualified(types[position]));
	char *setting = setting_expression(names[count - 1], count - 1);

	if (strcmp(names[position], "tenant") == 0)
		value = psprintf("eventloom.set_tenant(%s)", value);
	if (position == 0 && setting != NULL)
		value = psprintf("CASE WHEN %s IS NOT NULL THEN %s END", setting, value);
	return value;
}

RemoteFunction *
route_function_describe(const char *name, int count, char *const *names, const Oid *types,
						Oid same_result_as)
{
	static int described;
	RemoteFunction *function;
	StringInfoData query;
	TupleDesc row;
	Oid result;
	int columns =
		get_func_result_type(same_result_as, &result, &row) == TYPEFUNC_COMPOSITE ? row->natts : 1;

	function = MemoryContextAlloc(TopMemoryContext,
								  offsetof(RemoteFunction, columns) + columns * sizeof(Column));
	function->number = ++described;
	function->argument_count = count;
	function->column_count = columns;

	initStringInfo(&query);
	for (int i = 0; i < columns; i++)
	{
		Form_pg_attribute column = row != NULL ? TupleDescAttr(row, i) : NULL;

		describe_column(&function->columns[i], column != NULL ? column->atttypid : result);
		appendStringInfo(&query, "%s %s", i == 0 ? "SELECT" : ",",
						 column != NULL ? quote_identifier(NameStr(column->attname)) : "*");
	}
	appendStringInfo(&query, " FROM eventloom.%s(", quote_identifier(name));
	for (int i = 0; i < count; i++)
	{
		Oid send;
		bool varlena;

		getTypeBinaryOutputInfo(types[i], &send, &varlena);
		fmgr_info_cxt(send, &function->send[i], TopMemoryContext);
		if (setting_expression(names[i], i) == NULL)
			appendStringInfo(&query, "%s%s => %s", i == 0 ? "" : ", ", quote_identifier(names[i]),
							 argument_expression(count, names, types, i));
	}
	appendStringInfoChar(&query, ')');
	function->query = MemoryContextStrdup(TopMemoryContext, query.data);
	return function;
}

int
route_function_columns(const RemoteFunction *function)
{
	return function->column_count;
}

/* Send and receive functions convert to and from the client's encoding, which has no part here. */
static void
without_conversion(void (*work)(void *state), void *state)
{
	int client_encoding = pg_get_client_encoding();

	(void) SetClientEncoding(GetDatabaseEncoding());
	PG_TRY();
	{
		work(state);
	}
	PG_FINALLY();
	{
		(void) SetClientEncoding(client_encoding);
	}
	PG_END_TRY();
}

typedef struct Call
{
	RemoteFunction *function;
	const Argument *arguments;
	RowCallback callback;
	void *state;
	Request request;
	PGresult *rows;
} Call;

static void
encode_arguments(void *state)
{
	Call *call = state;

	for (int i = 0; i < call->request.count; i++)
	{
		bytea *bytes;

		if (call->arguments[i].null)
			continue;
		bytes = SendFunctionCall(&call->function->send[i], call->arguments[i].value);
		call->request.values[i] = VARDATA(bytes);
		call->request.lengths[i] = (int) (VARSIZE(bytes) - VARHDRSZ);
	}
}

static void
check_columns(const RemoteFunction *function, const PGresult *rows)
{
	bool same = PQnfields(rows) == function->column_count;

	for (int i = 0; same && i < function->column_count; i++)
		same = PQftype(rows, i) == function->columns[i].type;
	if (!same)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("the function has another result type in the tenant's database")));
}

static void
decode_rows(void *state)
{
	Call *call = state;
	RemoteFunction *function = call->function;
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext row_memory =
		AllocSetContextCreate(caller, "eventloom routed row", ALLOCSET_DEFAULT_SIZES);
	Datum *values = palloc(function->column_count * sizeof(Datum));
	bool *nulls = palloc(function->column_count * sizeof(bool));

	check_columns(function, call->rows);
	for (int row = 0; row < PQntuples(call->rows); row++)
	{
		CHECK_FOR_INTERRUPTS();
		MemoryContextReset(row_memory);
		MemoryContextSwitchTo(row_memory);
		for (int i = 0; i < function->column_count; i++)
		{
			Column *column = &function->columns[i];
			int length = PQgetlength(call->rows, row, i);
			StringInfoData bytes = {PQgetvalue(call->rows, row, i), length, length + 1};

			nulls[i] = PQgetisnull(call->rows, row, i);
			values[i] = ReceiveFunctionCall(&column->receive, nulls[i] ? NULL : &bytes,
											column->parameter, -1);
		}
		MemoryContextSwitchTo(caller);
		call->callback(call->state, values, nulls);
	}
	MemoryContextDelete(row_memory);
}

static void
blame_version(Failure *failure)
{
	failure->sqlstate = ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
	failure->detail = psprintf("That database said: %s.", failure->message);
	failure->message = "this routed call needs eventloom 0.2.0 or later in the tenant's database";
	failure->hint = "Run ALTER EXTENSION eventloom UPDATE there.";
}

Failure *
route_function_call(RemoteFunction *function, const char *cluster, const Argument *arguments,
					long milliseconds, RowCallback callback, void *state)
{
	Call call = {function,
				 arguments,
				 callback,
				 state,
				 {function->number, function->query, function->argument_count}};
	Failure *failure;

	without_conversion(encode_arguments, &call);
	failure = route_exchange(cluster, &call.request,
							 TimestampTzPlusMilliseconds(GetCurrentTimestamp(), milliseconds),
							 &call.rows);
	if (failure != NULL && failure->sqlstate == ERRCODE_UNDEFINED_FUNCTION && failure->in_query)
		blame_version(failure);
	if (failure != NULL)
		return failure;

	PG_TRY();
	{
		without_conversion(decode_rows, &call);
	}
	PG_FINALLY();
	{
		PQclear(call.rows);
	}
	PG_END_TRY();
	return NULL;
}
