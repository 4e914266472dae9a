/*
 * import_source.c
 *		Reads another store's events from a user's table or view.
 *
 * Values are converted here and not by casts in the query, so that a bad one
 * is reported by its row's position and is not quoted.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/relation.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/timestamp.h"

#include "base/name.h"
#include "log/event_id.h"
#include "log/validation.h"
#include "transfer/import_source.h"

#define POSITIONS_AT_ONCE 1000

typedef enum Field
{
	FIELD_POSITION,
	FIELD_STREAM,
	FIELD_TYPE,
	FIELD_DATA,
	FIELD_METADATA, /* optional from here on */
	FIELD_TAGS,
	FIELD_EVENT_ID,
	FIELD_RECORDED_AT,
	FIELD_SOURCE_VERSION,
	FIELD_STREAM_CLOSED,
	FIELD_COUNT
} Field;

static const struct
{
	const char *name;
	Oid types[5]; /* the first is what the others are converted to */
} fields[FIELD_COUNT] = {
	[FIELD_POSITION] = {"position", {INT8OID, INT4OID, INT2OID}},
	[FIELD_STREAM] = {"stream", {TEXTOID, VARCHAROID}},
	[FIELD_TYPE] = {"type", {TEXTOID, VARCHAROID}},
	[FIELD_DATA] = {"data", {JSONBOID, JSONOID, TEXTOID, VARCHAROID}},
	[FIELD_METADATA] = {"metadata", {JSONBOID, JSONOID, TEXTOID, VARCHAROID}},
	[FIELD_TAGS] = {"tags", {TEXTARRAYOID, VARCHARARRAYOID}},
	[FIELD_EVENT_ID] = {"event_id", {UUIDOID, TEXTOID, VARCHAROID}},
	[FIELD_RECORDED_AT] = {"recorded_at", {TIMESTAMPTZOID}},
	[FIELD_SOURCE_VERSION] = {"source_version", {INT8OID, INT4OID, INT2OID}},
	[FIELD_STREAM_CLOSED] = {"stream_closed", {BOOLOID}},
};

struct ImportSource
{
	char *name;				/* qualified and quoted */
	Oid types[FIELD_COUNT]; /* invalid for a column that is absent */
	Portal portal;
	SPITupleTable *rows;
	bool started;
	int64 last_position;
};

static void
add_column(ImportSource *source, Form_pg_attribute column)
{
	Oid type = getBaseType(column->atttypid);
	Field field = 0;

	while (field < FIELD_COUNT && strcmp(fields[field].name, NameStr(column->attname)) != 0)
		field++;
	if (field == FIELD_COUNT)
	{
		ereport(NOTICE, (errmsg("column \"%s\" of %s is not imported", NameStr(column->attname),
								source->name)));
		return;
	}
	for (const Oid *accepted = fields[field].types; *accepted != type; accepted++)
		if (!OidIsValid(*accepted))
			ereport(
				ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("column \"%s\" of %s must be %s, not %s", fields[field].name, source->name,
						format_type_be(fields[field].types[0]), format_type_be(type)),
				 type == TIMESTAMPOID
					 ? errhint("Say in a view which zone it is in, as with AT TIME ZONE 'UTC'.")
					 : errhint("Convert it in a view.")));
	source->types[field] = type;
}

ImportSource *
import_source_open(Oid relation_id)
{
	Relation relation = try_relation_open(relation_id, AccessShareLock);
	ImportSource *source = palloc0(sizeof(ImportSource));

	if (relation == NULL)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
						errmsg("argument \"source\" names no table or view")));
	source->name = quote_qualified_identifier(get_namespace_name(RelationGetNamespace(relation)),
											  RelationGetRelationName(relation));
	for (int i = 0; i < RelationGetNumberOfAttributes(relation); i++)
		if (!TupleDescAttr(RelationGetDescr(relation), i)->attisdropped)
			add_column(source, TupleDescAttr(RelationGetDescr(relation), i));
	relation_close(relation, NoLock);

	for (Field field = 0; field < FIELD_METADATA; field++)
		if (!OidIsValid(source->types[field]))
			ereport(
				ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("%s has no column \"%s\"", source->name, fields[field].name),
				 errhint(
					 "A source has position, stream, type and data, and may have "
					 "metadata, tags, event_id, recorded_at, source_version and stream_closed.")));
	return source;
}

static void
refuse_null_position(const ImportSource *source)
{
	ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
					errmsg("a row of %s has a NULL position", source->name)));
}

static int64
read_integer(const ImportSource *source, Field field, Datum value)
{
	Oid type = source->types[field];

	return type == INT8OID	 ? DatumGetInt64(value)
		   : type == INT4OID ? DatumGetInt32(value)
							 : DatumGetInt16(value);
}

/* The query may use `bound` as $1. Pinned, its cursor is safe from a trigger's CLOSE. */
static void
open_query(ImportSource *source, const char *query, int64 bound)
{
	MemoryContext caller = CurrentMemoryContext;
	Oid type = INT8OID;
	Datum value = Int64GetDatum(bound);

	source->portal =
		SPI_cursor_open_with_args(NULL, query, 1, &type, &value, NULL, true, CURSOR_OPT_NO_SCROLL);
	PinPortal(source->portal);
	MemoryContextSwitchTo(caller);
}

/* Replaces source->rows. After the last rows, it closes the query and returns 0. */
static int
fetch_rows(ImportSource *source, int capacity)
{
	MemoryContext caller = CurrentMemoryContext;
	int count;

	SPI_freetuptable(source->rows);
	SPI_cursor_fetch(source->portal, true, capacity);
	MemoryContextSwitchTo(caller);
	source->rows = SPI_tuptable;
	count = (int) SPI_processed;
	if (count == 0)
	{
		UnpinPortal(source->portal);
		SPI_cursor_close(source->portal);
		source->portal = NULL;
	}
	return count;
}

static Datum
first_column(const ImportSource *source, int row, bool *null)
{
	return SPI_getbinval(source->rows->vals[row], source->rows->tupdesc, 1, null);
}

void
import_source_visit_up_to(ImportSource *source, int64 last,
						  void (*visit)(void *state, int64 position), void *state)
{
	int count;

	open_query(source,
			   psprintf("SELECT s.position FROM %s s WHERE s.position OPERATOR(pg_catalog.<=) $1 "
						"OR s.position IS NULL ORDER BY 1",
						source->name),
			   last);
	while ((count = fetch_rows(source, POSITIONS_AT_ONCE)) > 0)
		for (int i = 0; i < count; i++)
		{
			bool null;
			Datum value = first_column(source, i, &null);

			if (null)
				refuse_null_position(source);
			visit(state, read_integer(source, FIELD_POSITION, value));
		}
}

void
import_source_start(ImportSource *source, const int64 *after)
{
	StringInfoData query;

	initStringInfo(&query);
	appendStringInfoString(&query, "SELECT s.position");
	for (Field field = FIELD_STREAM; field < FIELD_COUNT; field++)
		if (OidIsValid(source->types[field]))
			appendStringInfo(&query, ", s.%s", fields[field].name);
		else
			appendStringInfoString(&query, ", NULL");
	appendStringInfo(&query, " FROM %s s %s ORDER BY 1", source->name,
					 after != NULL ? "WHERE s.position OPERATOR(pg_catalog.>) $1" : "");
	open_query(source, query.data, after != NULL ? *after : 0);
}

/* The value as the field's first type, parsing it if it is text. */
static Datum
convert(const ImportSource *source, Field field, Datum value, const Place *row)
{
	MemoryContext memory = CurrentMemoryContext;
	Oid wanted = fields[field].types[0];

	if (source->types[field] == wanted)
		return value;
	PG_TRY();
	{
		value = DirectFunctionCall1(wanted == UUIDOID ? uuid_in : jsonb_in,
									CStringGetDatum(TextDatumGetCString(value)));
	}
	PG_CATCH();
	{
		int sqlstate = geterrcode();

		MemoryContextSwitchTo(memory);
		if (ERRCODE_TO_CATEGORY(sqlstate) != ERRCODE_DATA_EXCEPTION)
			PG_RE_THROW();
		FlushErrorState();
		input_refuse(sqlstate, KEY_PLACE(fields[field].name, row),
					 psprintf("is not valid as %s", format_type_be(wanted)));
	}
	PG_END_TRY();
	return value;
}

static Datum
read_document(const ImportSource *source, Field field, Datum value, const Place *row)
{
	if (toast_raw_datum_size(value) > MAX_APPEND_BYTES)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, KEY_PLACE(fields[field].name, row),
					 "is larger than 64 MiB");
	return convert(source, field, value, row);
}

static void
read_event(const ImportSource *source, Event *event, const Datum *values, const bool *nulls,
		   const Place *row)
{
	EventContent content = {0};

	for (Field field = FIELD_STREAM; field <= FIELD_TYPE; field++)
		if (nulls[field])
			input_refuse(ERRCODE_NULL_VALUE_NOT_ALLOWED, KEY_PLACE(fields[field].name, row),
						 "must not be NULL");
	event->stream = DatumGetTextPP(values[FIELD_STREAM]);
	input_check_name(VARSIZE_ANY_EXHDR(event->stream), MAX_STREAM_BYTES, KEY_PLACE("stream", row));
	event->stream_version = 0;
	if (!nulls[FIELD_SOURCE_VERSION])
	{
		event->stream_version =
			read_integer(source, FIELD_SOURCE_VERSION, values[FIELD_SOURCE_VERSION]);
		if (event->stream_version < 1)
			input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, KEY_PLACE("source_version", row),
						 "must count from 1");
	}

	content.type = DatumGetTextPP(values[FIELD_TYPE]);
	if (!nulls[FIELD_DATA])
		content.data = read_document(source, FIELD_DATA, values[FIELD_DATA], row);
	if (!nulls[FIELD_METADATA])
		content.metadata = read_document(source, FIELD_METADATA, values[FIELD_METADATA], row);
	if (!nulls[FIELD_TAGS])
		content.tag_count =
			input_label_array(values[FIELD_TAGS], MAX_TAGS, &content.tags, KEY_PLACE("tags", row));
	validation_set_content(event, &content, row);
	validation_set_time(event,
						nulls[FIELD_RECORDED_AT] ? GetCurrentTimestamp()
												 : DatumGetTimestampTz(values[FIELD_RECORDED_AT]),
						row);
	if (nulls[FIELD_EVENT_ID])
		event_id_generate(&event->event_id, GetCurrentTimestamp());
	else
		event->event_id =
			*DatumGetUUIDP(convert(source, FIELD_EVENT_ID, values[FIELD_EVENT_ID], row));
}

static int64
read_position(ImportSource *source, Datum value, bool null)
{
	int64 position;

	if (null)
		refuse_null_position(source);
	position = read_integer(source, FIELD_POSITION, value);
	if (source->started && position == source->last_position)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, SOURCE_ROW_PLACE(position),
					 "has the same position as another");
	source->started = true;
	source->last_position = position;
	return position;
}

int
import_source_next(ImportSource *source, Event *events, int64 *positions, int capacity)
{
	int count = fetch_rows(source, capacity);

	for (int i = 0; i < count; i++)
	{
		Datum values[FIELD_COUNT];
		bool nulls[FIELD_COUNT];

		heap_deform_tuple(source->rows->vals[i], source->rows->tupdesc, values, nulls);
		positions[i] = read_position(source, values[FIELD_POSITION], nulls[FIELD_POSITION]);
		read_event(source, &events[i], values, nulls, SOURCE_ROW_PLACE(positions[i]));
	}
	return count;
}

int
import_source_next_closed(ImportSource *source, text **streams, int capacity)
{
	int count;

	if (!OidIsValid(source->types[FIELD_STREAM_CLOSED]))
		return 0;
	if (source->portal == NULL)
		open_query(source,
				   psprintf("SELECT DISTINCT s.stream COLLATE pg_catalog.\"C\" FROM %s s "
							"WHERE s.stream_closed AND s.stream IS NOT NULL ORDER BY 1",
							source->name),
				   0);
	count = fetch_rows(source, capacity);
	for (int i = 0; i < count; i++)
	{
		bool null;

		streams[i] = DatumGetTextPP(first_column(source, i, &null));
	}
	return count;
}
