/*
 * upcast.c
 *		Takes a stored event through the upcasters of its type.
 *
 * A function runs as the role that registered it, confined to the event's tenant.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "utils/acl.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "base/name.h"
#include "definitions/definitions.h"
#include "definitions/upcast.h"
#include "tenancy/run_as.h"

/* A function, ready to be called. Without it a SQL function would be planned for each event. */
typedef struct Callee
{
	FmgrInfo function;
	uint64 epoch;
	bool is_running;
} Callee;

/* It rises whenever what a function has cached may have become stale. */
static uint64 epoch = 1;

/* For the callees of one epoch. It ends with the transaction. */
static MemoryContext callee_memory;
static uint64 callee_memory_epoch;
static int calls_running;

Oid
upcast_lookup(text *name)
{
	List *path = run_as_parse_name(name);
	Oid function = LookupFuncName(path, 1, &(Oid){JSONBOID}, true);

	if (!OidIsValid(function))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_FUNCTION),
						errmsg("function %s(jsonb) does not exist", NameListToString(path))));
	if (get_func_prokind(function) != PROKIND_FUNCTION || get_func_retset(function) ||
		get_func_rettype(function) != JSONBOID ||
		func_volatile(function) != PROVOLATILE_IMMUTABLE ||
		isAnyTempNamespace(get_func_namespace(function)))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("%s(jsonb) must be a permanent, IMMUTABLE function that returns jsonb",
						NameListToString(path))));
	if (compat_function_aclcheck(function, GetUserId(), ACL_EXECUTE) != ACLCHECK_OK)
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, NameListToString(path));
	return function;
}

static void
on_catalog_change(Datum argument, int cache, uint32 hash)
{
	epoch++;
}

static void
on_relation_change(Datum argument, Oid relation)
{
	epoch++;
}

static void
on_memory_end(void *argument)
{
	epoch++;
	callee_memory = NULL;
}

static void
prepare_callee_memory(void)
{
	static MemoryContextCallback at_end = {on_memory_end};
	static bool listens;

	if (!listens)
	{
		CacheRegisterSyscacheCallback(PROCOID, on_catalog_change, (Datum) 0);
		CacheRegisterRelcacheCallback(on_relation_change, (Datum) 0);
		listens = true;
	}
	if (callee_memory != NULL && callee_memory_epoch != epoch && calls_running == 0)
		MemoryContextDelete(callee_memory);
	if (callee_memory != NULL)
		return;
	callee_memory =
		AllocSetContextCreate(TopTransactionContext, "eventloom upcasters", ALLOCSET_SMALL_SIZES);
	MemoryContextRegisterResetCallback(callee_memory, &at_end);
	callee_memory_epoch = epoch;
}

static Callee *
callee_of(Definition *upcaster)
{
	Callee *callee = upcaster->callee;

	if (callee == NULL)
		callee = upcaster->callee =
			MemoryContextAllocZero(GetMemoryChunkContext(upcaster), sizeof(Callee));
	if (callee->is_running)
		ereport(ERROR, (errcode(ERRCODE_INVALID_RECURSION),
						errmsg("its function reads an event that needs it")));
	if (callee->epoch != epoch)
	{
		Oid function = upcast_lookup(upcaster->function);

		prepare_callee_memory();
		fmgr_info_cxt(function, &callee->function, callee_memory);
		callee->epoch = epoch;
	}
	return callee;
}

static NullableDatum
call(Callee *callee, Datum data)
{
	LOCAL_FCINFO(arguments, 1);
	NullableDatum result;

	InitFunctionCallInfoData(*arguments, &callee->function, 1, InvalidOid, NULL, NULL);
	arguments->args[0] = (NullableDatum){data};
	callee->is_running = true;
	calls_running++;
	PG_TRY();
	{
		result.value = FunctionCallInvoke(arguments);
	}
	PG_FINALLY();
	{
		callee->is_running = false;
		calls_running--;
	}
	PG_END_TRY();
	result.isnull = arguments->isnull;
	return result;
}

/* The result is a new chunk of the current memory context. */
static Datum
rewrite(Definition *upcaster, const Event *event)
{
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom upcast", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	NullableDatum result;
	RunAs previous;
	Datum data;

	if (!SearchSysCacheExists1(AUTHOID, ObjectIdGetDatum(upcaster->owner)))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT),
						errmsg("the role that registered it was dropped"),
						errhint("Have another role call eventloom.create_upcaster().")));
	previous = run_as_begin(upcaster->owner, event->tenant, upcaster->search_path);
	result = call(callee_of(upcaster), PointerGetDatum(PG_DETOAST_DATUM(event->data)));
	run_as_end(previous);
	if (result.isnull)
		ereport(
			ERROR,
			(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED), errmsg("its function returned NULL"),
			 errhint("jsonb_set() and || return NULL for a NULL argument, as for a missing key.")));
	MemoryContextSwitchTo(caller);
	data = PointerGetDatum(PG_DETOAST_DATUM_COPY(result.value));
	MemoryContextDelete(scratch);
	return data;
}

/* The offset goes into the message, since many drivers show nothing else. */
static void
rewrite_or_explain(Definition *upcaster, Event *event)
{
	MemoryContext caller = CurrentMemoryContext;

	PG_TRY();
	{
		event->data = rewrite(upcaster, event);
	}
	PG_CATCH();
	{
		ErrorData *error;

		epoch++;
		if (geterrcode() == ERRCODE_QUERY_CANCELED)
			PG_RE_THROW();
		MemoryContextSwitchTo(caller);
		error = CopyErrorData();
		FlushErrorState();
		error->message =
			psprintf("the upcaster of type \"%.*s\" failed at offset " INT64_FORMAT ": %s",
					 NAME_FORMAT(upcaster->name), event->tenant_offset, error->message);
		ReThrowError(error);
	}
	PG_END_TRY();
}

const Event *
upcast(const Event *stored, Event *room)
{
	Definition *upcaster = definitions_find_upcaster(stored->type);

	if (likely(upcaster == NULL))
		return stored;
	*room = *stored;
	for (; upcaster->next != NULL; upcaster = upcaster->next)
	{
		Datum before = room->data;

		if (upcaster->function == NULL || before == (Datum) 0)
			continue;
		rewrite_or_explain(upcaster, room);
		if (before != stored->data)
			pfree(DatumGetPointer(before));
	}
	room->type = upcaster->name;
	return room;
}

bool
upcast_has_function(const text *type)
{
	const Definition *upcaster = definitions_find_upcaster(type);

	while (upcaster != NULL && upcaster->function == NULL)
		upcaster = upcaster->next;
	return upcaster != NULL;
}
