/*
 * handler.c
 *		Passes a stretch of a tenant's log to a projection's handler.
 *
 * Async batches, inline projections and their rebuilds all come here.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/typcache.h"
#include "utils/varlena.h"

#include "base/name.h"
#include "log/metadata.h"
#include "projections/handler.h"
#include "store/envelope.h"
#include "store/event_reader.h"
#include "tenancy/run_as.h"

static Oid
envelope_type(void)
{
	return GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum("envelope"),
						   ObjectIdGetDatum(get_namespace_oid("eventloom", false)));
}

/* The name, without the argument list that may have been copied with it. */
static List *
parse_name(text *name)
{
	char *string = text_to_cstring(name);
	bool quoted = false;
	size_t length = 0;

	for (; string[length] != '\0' && (quoted || string[length] != '('); length++)
		quoted ^= string[length] == '"';
	return textToQualifiedNameList(cstring_to_text_with_len(string, (int) length));
}

Oid
handler_find(text *name)
{
	List *path = parse_name(name);
	Oid type = envelope_type();
	Oid function = LookupFuncName(path, 1, &type, true);
	Oid result;

	if (!OidIsValid(function))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_FUNCTION),
				 errmsg("handler %s(eventloom.envelope) does not exist", NameListToString(path)),
				 errhint("A handler is a function with one argument, an eventloom.envelope.")));
	result = get_func_rettype(function);
	if (get_func_prokind(function) != PROKIND_FUNCTION || get_func_retset(function) ||
		(result != VOIDOID && get_typtype(result) == TYPTYPE_PSEUDO) ||
		isAnyTempNamespace(get_func_namespace(function)))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("handler %s must be a permanent function that returns void or one value",
						NameListToString(path))));
	if (compat_function_aclcheck(function, GetUserId(), ACL_EXECUTE) != ACLCHECK_OK)
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, NameListToString(path));
	return function;
}

static void
describe_run(void *state)
{
	const HandlerRun *run = state;

	errcontext("projection \"%.*s\" version %d, at offset " INT64_FORMAT,
			   NAME_FORMAT(run->projection->name), run->projection->version, run->reached + 1);
}

static void
refuse_orphan(const Projection *projection)
{
	ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT),
					errmsg("the role that registered projection \"%.*s\" version %d was dropped",
						   NAME_FORMAT(projection->name), projection->version),
					errhint("Have another role call eventloom.adopt_projection(), or drop the "
							"projection.")));
}

static void
call_handler(FmgrInfo *function, TupleDesc envelope, const Event *event)
{
	LOCAL_FCINFO(call, 1);
	char *metadata = pstrdup(metadata_current());
	Datum values[ENVELOPE_COLUMNS];
	bool nulls[ENVELOPE_COLUMNS];

	/* Even a STABLE handler is to see the event, and what was done for the one before. */
	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	envelope_values(event, values, nulls);
	InitFunctionCallInfoData(*call, function, 1, InvalidOid, NULL, NULL);
	call->args[0] = (NullableDatum){HeapTupleGetDatum(heap_form_tuple(envelope, values, nulls))};
	(void) FunctionCallInvoke(call);
	PopActiveSnapshot();

	/* What it has set for this event must not reach those that happen to share its batch. */
	metadata_set(metadata);
}

static void
handle_events(HandlerRun *run, EventReader *reader, bool as_registrant)
{
	const Projection *projection = run->projection;
	TupleDesc envelope = lookup_rowtype_tupdesc_copy(envelope_type(), -1);
	MemoryContext per_event =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom event", ALLOCSET_DEFAULT_SIZES);
	FmgrInfo function = {.fn_oid = InvalidOid};
	const Event *event;

	if (envelope->natts != ENVELOPE_COLUMNS)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("type eventloom.envelope has been altered")));

	event_reader_scan_log(reader, run->reached + 1, run->up_to);
	while ((event = event_reader_next(reader)) != NULL)
	{
		if (projection->type_count == 0 ||
			name_in_list(event->type, projection->types, projection->type_count))
		{
			MemoryContext caller;

			/* Looked up this late, a missing handler fails an event that it would have got. */
			if (!OidIsValid(function.fn_oid))
			{
				if (!as_registrant)
					refuse_orphan(projection);
				fmgr_info(handler_find(projection->handler), &function);
			}
			caller = MemoryContextSwitchTo(per_event);
			call_handler(&function, envelope, event);
			MemoryContextSwitchTo(caller);
			MemoryContextReset(per_event);
		}
		run->reached = event->tenant_offset;
		if (run->deadline != 0 && GetCurrentTimestamp() >= run->deadline)
			return;
	}
	run->reached = Max(run->reached, run->up_to);
}

void
handler_run(HandlerRun *run, Snapshot snapshot)
{
	ErrorContextCallback context = {error_context_stack, describe_run, run};
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom handler", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	Oid registrant = run->projection->owner;
	bool exists = SearchSysCacheExists1(AUTHOID, ObjectIdGetDatum(registrant));

	/* Without its registrant a projection can still pass over the events of other types. */
	RunAs previous =
		run_as_begin(exists ? registrant : GetUserId(), run->tenant, run->projection->search_path);
	EventReader *reader = event_reader_open(run->tenant, snapshot);

	error_context_stack = &context;
	handle_events(run, reader, exists);
	error_context_stack = context.previous;

	event_reader_close(reader);
	CommandCounterIncrement();
	run_as_end(previous);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}
