/*
 * options.c
 *		The columns that a capture names in its trigger's arguments.
 *
 * No command alters a trigger's arguments, and creating the trigger anew would
 * discard its pending calls and enable it. So a rename updates its catalog row.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "nodes/value.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "capture/options.h"
#include "store/event.h"

static bool
is_capture(const FormData_pg_trigger *trigger)
{
	return trigger->tgnargs == CAPTURE_ARGUMENTS &&
		   strcmp(get_func_name(trigger->tgfoid), "_capture") == 0 &&
		   strcmp(get_namespace_name(get_func_namespace(trigger->tgfoid)), "eventloom") == 0;
}

/* Copies of the catalog rows of the triggers that capture the table, whatever their names. */
static List *
capture_triggers(Relation catalog, Oid table)
{
	List *rows = NIL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple row;

	ScanKeyInit(&key, Anum_pg_trigger_tgrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(table));
	scan = systable_beginscan(catalog, TriggerRelidNameIndexId, true, NULL, 1, &key);
	while ((row = systable_getnext(scan)) != NULL)
		if (is_capture((Form_pg_trigger) GETSTRUCT(row)))
			rows = lappend(rows, heap_copytuple(row));
	systable_endscan(scan);
	return rows;
}

/* Each argument ends with a zero byte. */
static char *
argument(Relation catalog, HeapTuple trigger, int number)
{
	bool null;
	Datum all = heap_getattr(trigger, Anum_pg_trigger_tgargs, RelationGetDescr(catalog), &null);
	bytea *bytes = DatumGetByteaPP(all);
	char *next = VARDATA_ANY(bytes);

	for (int i = 0; i < number; i++)
		next += strlen(next) + 1;
	return next;
}

static List *
parse_names(char *array)
{
	text **elements = NULL;
	int count = event_labels(OidInputFunctionCall(F_ARRAY_IN, array, TEXTOID, -1), &elements);
	List *names = NIL;

	for (int i = 0; i < count; i++)
		names = lappend(names, makeString(text_to_cstring(elements[i])));
	return names;
}

List *
options_excluded(Oid table)
{
	Relation catalog = table_open(TriggerRelationId, AccessShareLock);
	List *names = NIL;
	ListCell *cell;

	foreach(cell, capture_triggers(catalog, table))
		names = list_concat_unique(
			names, parse_names(argument(catalog, lfirst(cell), ARGUMENT_EXCLUDED_COLUMNS)));
	table_close(catalog, AccessShareLock);
	return names;
}

static const char *
renamed(const char *name, const char *old_name, const char *new_name)
{
	return strcmp(name, old_name) == 0 ? new_name : name;
}

static const char *
renamed_in_array(char *array, const char *old_name, const char *new_name)
{
	ArrayBuildState *names = initArrayResult(TEXTOID, CurrentMemoryContext, false);
	ListCell *cell;

	foreach(cell, parse_names(array))
		accumArrayResult(names,
						 CStringGetTextDatum(renamed(strVal(lfirst(cell)), old_name, new_name)),
						 false, TEXTOID, CurrentMemoryContext);
	return OidOutputFunctionCall(F_ARRAY_OUT, makeArrayResult(names, CurrentMemoryContext));
}

static void
rename_in_trigger(Relation catalog, HeapTuple trigger, const char *old_name, const char *new_name)
{
	const char *arguments[CAPTURE_ARGUMENTS] = {
		argument(catalog, trigger, ARGUMENT_PREFIX),
		renamed(argument(catalog, trigger, ARGUMENT_TENANT_COLUMN), old_name, new_name),
		renamed_in_array(argument(catalog, trigger, ARGUMENT_KEY_COLUMNS), old_name, new_name),
		renamed_in_array(argument(catalog, trigger, ARGUMENT_EXCLUDED_COLUMNS), old_name, new_name),
	};
	int column = Anum_pg_trigger_tgargs;
	bool null = false;
	StringInfoData bytes;
	Datum value;

	initStringInfo(&bytes);
	for (int i = 0; i < CAPTURE_ARGUMENTS; i++)
		appendBinaryStringInfo(&bytes, arguments[i], (int) strlen(arguments[i]) + 1);
	value = PointerGetDatum(cstring_to_text_with_len(bytes.data, bytes.len));
	CatalogTupleUpdate(
		catalog, &trigger->t_self,
		heap_modify_tuple_by_cols(trigger, RelationGetDescr(catalog), 1, &column, &value, &null));
}

void
options_rename_column(Oid table, const char *old_name, const char *new_name)
{
	Relation catalog = table_open(TriggerRelationId, RowExclusiveLock);
	ListCell *cell;

	foreach(cell, capture_triggers(catalog, table))
	{
		rename_in_trigger(catalog, lfirst(cell), old_name, new_name);
		CacheInvalidateRelcacheByRelid(table);
	}
	table_close(catalog, RowExclusiveLock);
	CommandCounterIncrement();
}
