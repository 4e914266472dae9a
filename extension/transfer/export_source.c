/*
 * export_source.c
 *		Reads an export from a table, for an import or a restore.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/pg_class.h"
#include "executor/spi.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/numeric.h"
#include "utils/rel.h"

#include "store/privileged.h"
#include "transfer/export_source.h"
#include "transfer/records.h"

#define FETCH_ROWS 50
#define BATCH_BYTES ((Size) 1000000)

typedef struct Load
{
	text *tenant;
	Jsonb *header;
	Statement *store;
	int64 event_count;
	Datum checksum; /* numeric, of the batches before this one */

	/* The batch, which lives in `memory`. */
	MemoryContext memory;
	List *events;
	ArrayBuildState *rows;
	ArrayBuildState *others;
	Datum batch_checksum;
	Size bytes;
} Load;

static void
refuse(const char *cause, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("the export is refused: %s", cause),
			 detail != NULL ? errdetail("%s.", detail) : 0,
			 errhint("Load the whole of one export, unchanged, into an empty table.")));
}

char *
export_source_query(Oid source)
{
	Relation relation = try_relation_open(source, AccessShareLock);
	const char *column = NULL;
	char *name = DatumGetCString(DirectFunctionCall1(regclassout, ObjectIdGetDatum(source)));
	int count = 0;

	if (relation != NULL)
	{
		char kind = relation->rd_rel->relkind;

		if (kind == RELKIND_RELATION || kind == RELKIND_PARTITIONED_TABLE || kind == RELKIND_VIEW ||
			kind == RELKIND_MATVIEW || kind == RELKIND_FOREIGN_TABLE)
			for (int i = 0; i < RelationGetNumberOfAttributes(relation); i++)
			{
				Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(relation), i);

				if (attribute->atttypid == JSONBOID && count++ == 0)
					column = quote_identifier(pstrdup(NameStr(attribute->attname)));
			}
		relation_close(relation, NoLock);
	}
	if (count != 1)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("%s must be a table or view with exactly one jsonb column", name)));
	return psprintf("SELECT %s FROM %s WHERE %s IS NOT NULL", column, name, column);
}

Jsonb *
export_source_verify(const char *query)
{
	Oid type = TEXTOID;
	Datum argument = CStringGetTextDatum(query);
	bool null;

	SPI_execute_with_args("SELECT eventloom._verify_export($1)", 1, &type, &argument, NULL, false,
						  0);
	return DatumGetJsonbP(SPI_getbinval(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1, &null));
}

char *
export_source_string(Jsonb *header, const char *key)
{
	JsonbValue *value = getKeyJsonValueFromContainer(&header->root, key, (int) strlen(key), NULL);

	return value != NULL && value->type == jbvString
			   ? pnstrdup(value->val.string.val, value->val.string.len)
			   : NULL;
}

static void
begin_batch(Load *load)
{
	MemoryContextReset(load->memory);
	MemoryContextSwitchTo(load->memory);
	load->events = NIL;
	load->rows = NULL;
	load->others = NULL;
	load->batch_checksum = NumericGetDatum(int64_to_numeric(0));
	load->bytes = 0;
}

static void
add_record(Load *load, Datum value, Datum digest)
{
	Jsonb *record = DatumGetJsonbPCopy(value);

	if (records_is_kind(record, "trailer"))
		return;
	load->batch_checksum = DirectFunctionCall2(numeric_add, load->batch_checksum,
											   DirectFunctionCall1(int8_numeric, digest));
	load->bytes += VARSIZE(record);
	if (records_is_kind(record, "event"))
		load->events = lappend(load->events, record);
	else if (records_is_kind(record, "row"))
		load->rows =
			accumArrayResult(load->rows, PointerGetDatum(record), false, JSONBOID, load->memory);
	else
		load->others =
			accumArrayResult(load->others, PointerGetDatum(record), false, JSONBOID, load->memory);
}

/*
 * Whatever is wrong with one of the store's records, the caller hears of a refused
 * export. A row's error is its table's, which may have other keys or checks by now.
 */
static void
store_batch(Load *load, MemoryContext lasting)
{
	static Statement store_rows = {"SELECT eventloom._load_rows($1, $2, $3)"};

	PG_TRY();
	{
		records_store_events(load->tenant, load->events);
		if (load->others != NULL)
			privileged_value(load->store, ARGUMENTS(TEXT_ARGUMENT(load->tenant),
													{JSONBARRAYOID,
													 makeArrayResult(load->others, load->memory)}));
	}
	PG_CATCH();
	{
		int sqlstate = geterrcode();
		ErrorData *error;

		MemoryContextSwitchTo(lasting);
		if (ERRCODE_TO_CATEGORY(sqlstate) != ERRCODE_DATA_EXCEPTION &&
			sqlstate != ERRCODE_PROGRAM_LIMIT_EXCEEDED && sqlstate != ERRCODE_NOT_NULL_VIOLATION &&
			sqlstate != ERRCODE_UNIQUE_VIOLATION)
			PG_RE_THROW();
		error = CopyErrorData();
		FlushErrorState();
		refuse("a record is malformed or collides with another", error->message);
	}
	PG_END_TRY();

	if (load->rows != NULL)
		privileged_value(&store_rows,
						 ARGUMENTS(TEXT_ARGUMENT(load->tenant),
								   pointer_argument(JSONBOID, load->header),
								   {JSONBARRAYOID, makeArrayResult(load->rows, load->memory)}));

	MemoryContextSwitchTo(lasting);
	load->event_count += list_length(load->events);
	load->checksum = DirectFunctionCall2(numeric_add, load->checksum, load->batch_checksum);
}

static void
store_source(Load *load, const char *query)
{
	MemoryContext lasting = CurrentMemoryContext;

	/* OFFSET has the source compute each record once. */
	Portal portal = SPI_cursor_open_with_args(
		NULL, psprintf("SELECT r, eventloom._digest(r) FROM (%s OFFSET 0) s (r)", query), 0, NULL,
		NULL, NULL, false, CURSOR_OPT_NO_SCROLL);
	SPITupleTable *rows;
	uint64 count;

	/* A trigger on the events could close it otherwise. */
	PinPortal(portal);
	load->checksum = NumericGetDatum(int64_to_numeric(0));
	load->memory = AllocSetContextCreate(lasting, "eventloom batch", ALLOCSET_DEFAULT_SIZES);
	begin_batch(load);
	do
	{
		SPI_cursor_fetch(portal, true, FETCH_ROWS);
		MemoryContextSwitchTo(load->memory);
		rows = SPI_tuptable;
		count = SPI_processed;
		for (uint64 i = 0; i < count; i++)
		{
			Datum values[2];
			bool nulls[2];

			heap_deform_tuple(rows->vals[i], rows->tupdesc, values, nulls);
			if (!nulls[0])
				add_record(load, values[0], values[1]);
			if (load->bytes > BATCH_BYTES)
			{
				store_batch(load, lasting);
				begin_batch(load);
			}
		}
		SPI_freetuptable(rows);
	} while (count > 0);
	store_batch(load, lasting);
	UnpinPortal(portal);
	SPI_cursor_close(portal);
}

int64
export_source_load(text *tenant, const char *query, Jsonb *header, Statement *store)
{
	Load load = {.tenant = tenant, .header = header, .store = store};

	store_source(&load, query);
	if (strcmp(DatumGetCString(DirectFunctionCall1(numeric_out, load.checksum)),
			   export_source_string(header, "checksum")) != 0)
		refuse("its source changed while it was being read", NULL);
	MemoryContextDelete(load.memory);
	return load.event_count;
}
