/*
 * registration.c
 *		SQL: creating, altering and adopting projections.
 *
 * The handler is looked up, and the role checked, as the caller. The rest is in SQL.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"

#include "base/call.h"
#include "base/input.h"
#include "log/command.h"
#include "projections/catch_up.h"
#include "projections/handler_lookup.h"
#include "projections/turn.h"
#include "store/privileged.h"
#include "tenancy/run_as.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_create_projection);
PG_FUNCTION_INFO_V1(eventloom_create_inline_projection);
PG_FUNCTION_INFO_V1(eventloom_alter_projection);
PG_FUNCTION_INFO_V1(eventloom_adopt_projection);

/* The signature of create_projection in 0.1.0 ends before this. */
#define FIRST_OPTION 5

#define ROLE_ARGUMENT(role) ((Argument){REGROLEOID, ObjectIdGetDatum(role), !OidIsValid(role)})
#define PASSED_ON(type, position) \
	((Argument){type, PG_GETARG_DATUM(position), PG_ARGISNULL(position)})

static text *
handler_argument(FunctionCallInfo fcinfo, int position)
{
	bool takes_array;
	Oid function;

	if (PG_ARGISNULL(position))
		return NULL;
	function =
		handler_lookup(call_name(fcinfo, position, "handler", MAX_STREAM_BYTES), &takes_array);
	return run_as_function_name(function);
}

static Argument
types_argument(FunctionCallInfo fcinfo, int position)
{
	text **labels;

	if (call_has(fcinfo, position))
		(void) input_label_array(PG_GETARG_DATUM(position), MAX_QUERY_TYPES, &labels,
								 ARGUMENT_PLACE("types"));
	return PASSED_ON(TEXTARRAYOID, position);
}

static void
require_may_become(Oid role, const char *hint)
{
	char *name = GetUserNameFromId(role, false);

	if (!compat_can_set_role(GetUserId(), role))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("must be able to SET ROLE \"%s\", which the projection runs as", name),
				 errhint("%s", hint)));
}

static Oid
run_as_argument(FunctionCallInfo fcinfo, int position)
{
	if (!call_has(fcinfo, position))
		return InvalidOid;
	require_may_become(PG_GETARG_OID(position), "Pass a role of which you are a member.");
	return PG_GETARG_OID(position);
}

static void
require_callable(const text *name, int32 version)
{
	CommandCounterIncrement();
	handler_lookup_as_owner(projections_find_any(name, version));
}

/* Calls a function like _register_projection, for a call that begins (name, version, handler). */
static NullableDatum
register_as_caller(Statement *statement, FunctionCallInfo fcinfo, text *mode, int types_position)
{
	text *name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	Datum version = call_required(fcinfo, 1, "version");
	text *handler = handler_argument(fcinfo, 2);

	scope_require_access(ACCESS_ADMINISTER);
	return privileged_value(
		statement, ARGUMENTS(TEXT_ARGUMENT(name), {INT4OID, version}, TEXT_ARGUMENT(handler),
							 TEXT_ARGUMENT(mode), types_argument(fcinfo, types_position),
							 ROLE_ARGUMENT(GetUserId()), TEXT_ARGUMENT(run_as_search_path())));
}

static void
register_with_options(FunctionCallInfo fcinfo, text *mode)
{
	static Statement create = {"SELECT eventloom._register_projection($1, $2, $3, $4, $5, $6, $7,"
							   " $8, $9, $10, $11, $12, $13, $14)"};
	text *name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	int32 version = DatumGetInt32(call_required(fcinfo, 1, "version"));
	text *handler = handler_argument(fcinfo, 2);
	Oid run_as;

	scope_require_access(ACCESS_ADMINISTER);
	run_as = run_as_argument(fcinfo, 8);
	privileged_value(&create,
					 ARGUMENTS(TEXT_ARGUMENT(name), INT4_ARGUMENT(version), TEXT_ARGUMENT(handler),
							   TEXT_ARGUMENT(mode), types_argument(fcinfo, 4),
							   ROLE_ARGUMENT(OidIsValid(run_as) ? run_as : GetUserId()),
							   TEXT_ARGUMENT(run_as_search_path()), PASSED_ON(TEXTOID, 5),
							   PASSED_ON(INT4OID, 6), PASSED_ON(REGCLASSARRAYOID, 7),
							   BOOL_ARGUMENT(OidIsValid(run_as)), PASSED_ON(TEXTOID, 9),
							   PASSED_ON(BOOLOID, 10), PASSED_ON(BOOLOID, 11)));
	if (OidIsValid(run_as))
		require_callable(name, version);
}

/*
 * create_projection(name, version, handler, mode, types,
 *                   start, continue_from, tables, run_as, on_error, skip_erased, trace)
 */
Datum
eventloom_create_projection(PG_FUNCTION_ARGS)
{
	static Statement create = {"SELECT eventloom._register_projection($1, $2, $3, $4, $5, $6, $7)"};
	text *mode = call_name(fcinfo, 3, "mode", MAX_LABEL_BYTES);

	if (PG_NARGS() > FIRST_OPTION)
		register_with_options(fcinfo, mode);
	else
		register_as_caller(&create, fcinfo, mode, 4);
	PG_RETURN_VOID();
}

/* create_inline_projection(name, version, handler, types) */
Datum
eventloom_create_inline_projection(PG_FUNCTION_ARGS)
{
	static Statement begin = {"SELECT eventloom._begin_inline($1, $2, $3, $4, $5, $6, $7)"};
	static Statement finish = {"SELECT eventloom._finish_inline($1, $2)"};
	text *name;
	int32 version;

	turn_require_procedure(fcinfo, "create_inline_projection()");
	(void) call_required(fcinfo, 2, "handler");
	if (!DatumGetBool(register_as_caller(&begin, fcinfo, cstring_to_text("async"), 3).value))
		PG_RETURN_VOID();

	SPI_connect_ext(SPI_OPT_NONATOMIC);
	name = PG_GETARG_TEXT_P_COPY(0);
	version = PG_GETARG_INT32(1);
	SPI_commit();
	catch_up(&(CatchUp){name, version});

	turn_begin();
	if (turn_lock_extension())
		privileged_value(&finish, ARGUMENTS(TEXT_ARGUMENT(name), INT4_ARGUMENT(version)));
	turn_commit();
	SPI_finish();
	PG_RETURN_VOID();
}

/* alter_projection(name, version, handler, types, run_as, tables, on_error, skip_erased, trace) */
Datum
eventloom_alter_projection(PG_FUNCTION_ARGS)
{
	static Statement begin = {"SELECT eventloom._begin_alteration($1, $2)"};
	static Statement alter = {
		"SELECT eventloom._alter_projection($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"};
	text *name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	int32 version = DatumGetInt32(call_required(fcinfo, 1, "version"));
	text *handler = handler_argument(fcinfo, 2);
	NullableDatum owner;
	Oid run_as;

	scope_require_access(ACCESS_ADMINISTER);
	run_as = run_as_argument(fcinfo, 4);
	owner = privileged_value(&begin, ARGUMENTS(TEXT_ARGUMENT(name), INT4_ARGUMENT(version)));

	/* Whoever chooses the handler, or its events or tables, has the use of the role's rights. */
	if (!OidIsValid(run_as) && !owner.isnull)
		require_may_become(DatumGetObjectId(owner.value), "Or give it a run_as of your own.");
	privileged_value(&alter, ARGUMENTS(TEXT_ARGUMENT(name), INT4_ARGUMENT(version),
									   TEXT_ARGUMENT(handler), types_argument(fcinfo, 3),
									   ROLE_ARGUMENT(run_as), TEXT_ARGUMENT(run_as_search_path()),
									   PASSED_ON(REGCLASSARRAYOID, 5), PASSED_ON(TEXTOID, 6),
									   PASSED_ON(BOOLOID, 7), PASSED_ON(BOOLOID, 8)));
	if (handler != NULL || OidIsValid(run_as))
		require_callable(name, version);
	PG_RETURN_VOID();
}

/* adopt_projection(name, version) */
Datum
eventloom_adopt_projection(PG_FUNCTION_ARGS)
{
	static Statement adopt = {"SELECT eventloom._adopt_projection($1, $2, $3, $4)"};
	text *name = call_name(fcinfo, 0, "name", MAX_LABEL_BYTES);
	int32 version = DatumGetInt32(call_required(fcinfo, 1, "version"));

	scope_require_access(ACCESS_ADMINISTER);
	privileged_value(&adopt,
					 ARGUMENTS(TEXT_ARGUMENT(name), INT4_ARGUMENT(version),
							   ROLE_ARGUMENT(GetUserId()), TEXT_ARGUMENT(run_as_search_path())));
	require_callable(name, version);
	PG_RETURN_VOID();
}
