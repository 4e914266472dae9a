/*
 * definitions.c
 *		What the database says of event types, as last committed: rules and upcasters.
 *
 * A session keeps all of it, and reads it again after a change, as it would a catalog.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "base/name_map.h"
#include "definitions/definitions.h"
#include "store/event.h"
#include "store/row.h"
#include "tenancy/run_as.h"

PG_FUNCTION_INFO_V1(eventloom_type_names);

#define SIEVE_BITS 16384

typedef struct Definitions
{
	MemoryContext memory;
	uint64 generation;
	NameMap *by_name;
	List *all;
	bool required;
	bool has_upcasters;
	bits8 sieve[SIEVE_BITS / BITS_PER_BYTE]; /* spares most reads the hashing of their type */
} Definitions;

static Definitions *cached;

static inline uint32
sieve_position(const text *type)
{
	const unsigned char *bytes = (const unsigned char *) VARDATA_ANY(type);
	uint32 length = VARSIZE_ANY_EXHDR(type);

	if (length == 0)
		return 0;
	return (((length * 37 + bytes[0]) * 37 + bytes[length / 2]) * 37 + bytes[length - 1]) %
		   SIEVE_BITS;
}

static Definition *
enter(Definitions *definitions, Datum name)
{
	Definition *definition = name_map_get(definitions->by_name, DatumGetTextPP(name));

	if (definition == NULL)
	{
		definition = palloc0(sizeof(Definition));
		definition->name = DatumGetTextPCopy(name);
		name_map_put(definitions->by_name, definition->name, definition);
		definitions->all = lappend(definitions->all, definition);
	}
	return definition;
}

static void
keep_type(Definitions *definitions, const Datum *values, const bool *nulls)
{
	Definition *definition = enter(definitions, values[DEFINED_TYPE]);

	definition->is_defined = true;
	if (!nulls[DEFINED_RULE])
		definition->rule = PointerGetDatum(PG_DETOAST_DATUM_COPY(values[DEFINED_RULE]));
}

static void
keep_requirement(Definitions *definitions, const Datum *values, const bool *nulls)
{
	definitions->required = true;
}

static void
keep_upcaster(Definitions *definitions, const Datum *values, const bool *nulls)
{
	Definition *definition = enter(definitions, values[UPCASTERS_FROM_TYPE]);
	uint32 position = sieve_position(definition->name);

	definition->next = enter(definitions, values[UPCASTERS_TO_TYPE]);
	definitions->has_upcasters = true;
	definitions->sieve[position / BITS_PER_BYTE] |= 1 << position % BITS_PER_BYTE;
	if (nulls[UPCASTERS_FUNCTION] || nulls[UPCASTERS_SEARCH_PATH])
		return;
	definition->function = DatumGetTextPCopy(values[UPCASTERS_FUNCTION]);
	definition->search_path =
		run_as_usable_path(TextDatumGetCString(values[UPCASTERS_SEARCH_PATH]));
	if (!nulls[UPCASTERS_OWNER])
		definition->owner = DatumGetObjectId(values[UPCASTERS_OWNER]);
}

static void
read_table(Definitions *definitions, StoreTable which,
		   void (*keep)(Definitions *definitions, const Datum *values, const bool *nulls))
{
	Relation table = catalog_open_table(which, AccessShareLock);
	TupleTableSlot *row = table_slot_create(table, NULL);

	/* Of the snapshots that see the latest commits, a parallel worker may take only this kind. */
	Snapshot snapshot = RegisterSnapshot(GetCatalogSnapshot(RelationGetRelid(table)));
	TableScanDesc scan = table_beginscan_strat(table, snapshot, 0, NULL, false, false);

	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		Datum values[MAX_TABLE_COLUMNS];
		bool nulls[MAX_TABLE_COLUMNS];

		row_from_slot(catalog_layout(table), row, values, nulls);
		keep(definitions, values, nulls);
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(row);
	UnregisterSnapshot(snapshot);
	table_close(table, AccessShareLock);
}

static void
link_names(Definitions *definitions)
{
	ListCell *cell;

	foreach(cell, definitions->all)
	{
		Definition *first = lfirst(cell);
		int steps = 0;

		CHECK_FOR_INTERRUPTS();
		for (Definition *later = first->next; later != NULL; later = later->next)
		{
			if (++steps > list_length(definitions->all))
				ereport(ERROR, (errcode(ERRCODE_INVALID_RECURSION),
								errmsg("the upcasters of type \"%.*s\" form a cycle",
									   NAME_FORMAT(first->name)),
								errhint("Call eventloom.drop_upcaster().")));
			first->other_names = lappend(first->other_names, later);
			later->other_names = lappend(later->other_names, first);
		}
	}
}

static void
load(void)
{
	MemoryContext memory =
		AllocSetContextCreate(CurrentMemoryContext, "eventloom definitions", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(memory);
	Definitions *definitions = palloc0(sizeof(Definitions));

	definitions->memory = memory;
	definitions->generation = catalog_generation();
	definitions->by_name = name_map_create(8);
	if (catalog_has_table(TABLE_UPCASTERS))
	{
		read_table(definitions, TABLE_DEFINED_TYPES, keep_type);
		read_table(definitions, TABLE_TYPES_REQUIRED, keep_requirement);
		read_table(definitions, TABLE_UPCASTERS, keep_upcaster);
		link_names(definitions);
	}
	MemoryContextSwitchTo(caller);

	if (cached != NULL)
		MemoryContextSetParent(cached->memory, TopTransactionContext);
	MemoryContextSetParent(memory, TopMemoryContext);
	cached = definitions;
}

static inline Definitions *
current(void)
{
	while (unlikely(cached == NULL || cached->generation != catalog_generation()))
		load();
	return cached;
}

Definition *
definitions_find(const text *type)
{
	Definitions *definitions = current();

	return definitions->all != NIL ? name_map_get(definitions->by_name, type) : NULL;
}

Definition *
definitions_find_upcaster(const text *type)
{
	Definitions *definitions = current();
	Definition *definition;
	uint32 position;

	if (likely(!definitions->has_upcasters))
		return NULL;
	position = sieve_position(type);
	if ((definitions->sieve[position / BITS_PER_BYTE] & 1 << position % BITS_PER_BYTE) == 0)
		return NULL;
	definition = name_map_get(definitions->by_name, type);
	return definition != NULL && definition->next != NULL ? definition : NULL;
}

bool
definitions_are_required(void)
{
	return current()->required;
}

int
definitions_add_names(text ***types, int count)
{
	List *added = NIL;
	text **widened;
	ListCell *cell;

	for (int i = 0; i < count && current()->has_upcasters; i++)
	{
		const Definition *definition = definitions_find((*types)[i]);

		CHECK_FOR_INTERRUPTS();
		if (definition != NULL)
			added = list_concat_unique_ptr(added, definition->other_names);
	}
	if (added == NIL)
		return count;

	widened = palloc((count + list_length(added)) * sizeof(text *));
	memcpy(widened, *types, count * sizeof(text *));
	foreach(cell, added)
		widened[count++] = name_copy(((Definition *) lfirst(cell))->name);
	*types = widened;
	return count;
}

List *
definitions_with_functions(void)
{
	List *found = NIL;
	ListCell *cell;

	foreach(cell, current()->all)
		if (((Definition *) lfirst(cell))->function != NULL)
			found = lappend(found, lfirst(cell));
	return found;
}

/* _type_names(types) */
Datum
eventloom_type_names(PG_FUNCTION_ARGS)
{
	text **types = NULL;
	int count = event_labels(PG_GETARG_DATUM(0), &types);
	Datum *elements;

	count = definitions_add_names(&types, count);
	elements = palloc(count * sizeof(Datum));
	for (int i = 0; i < count; i++)
		elements[i] = PointerGetDatum(types[i]);
	PG_RETURN_ARRAYTYPE_P(construct_array(elements, count, TEXTOID, -1, false, TYPALIGN_INT));
}
