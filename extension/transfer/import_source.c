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
#include "log/command.h"
#include "log/event_id.h"
#include "transfer/import_source.h"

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
			ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
							errmsg("%s has no column \"%s\"", source->name, fields[field].name),
							errhint("A source has position, stream, type and data, and may have "
									"metadata, tags, event_id and recorded_at.")));
	return source;
}

static void
refuse_null_position(const ImportSource *source)
{
	ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
					errmsg("a row of %s has a NULL position", source->name)));
}

int64
import_source_count_up_to(ImportSource *source, int64 position)
{
	Oid type = INT8OID;
	Datum bound = Int64GetDatum(position);
	Datum counts[2];
	bool nulls[2];

	SPI_execute_with_args(
		psprintf("SELECT pg_catalog.count(*), pg_catalog.count(s.position) FROM %s s "
				 "WHERE s.position OPERATOR(pg_catalog.<=) $1 OR s.position IS NULL",
				 source->name),
		1, &type, &bound, NULL, true, 0);
	heap_deform_tuple(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, counts, nulls);
	if (DatumGetInt64(counts[0]) != DatumGetInt64(counts[1]))
		refuse_null_position(source);
	return DatumGetInt64(counts[0]);
}

void
import_source_start(ImportSource *source, const int64 *after)
{
	Oid type = INT8OID;
	Datum bound = Int64GetDatum(after != NULL ? *after : 0);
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
	source->portal = SPI_cursor_open_with_args(NULL, query.data, 1, &type, &bound, NULL, true,
											   CURSOR_OPT_NO_SCROLL);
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

static Datum
read_metadata(const ImportSource *source, Datum value, const Place *row)
{
	Jsonb *metadata = DatumGetJsonbP(read_document(source, FIELD_METADATA, value, row));
	JsonbValue root = input_root(metadata);

	return command_has_metadata(&root, row) ? PointerGetDatum(metadata) : event_empty_object();
}

static void
read_event(const ImportSource *source, Event *event, const Datum *values, const bool *nulls,
		   const Place *row)
{
	text **tags = NULL;
	int tag_count = 0;

	for (Field field = FIELD_STREAM; field <= FIELD_TYPE; field++)
		if (nulls[field])
			input_refuse(ERRCODE_NULL_VALUE_NOT_ALLOWED, KEY_PLACE(fields[field].name, row),
						 "must not be NULL");
	event->stream = DatumGetTextPP(values[FIELD_STREAM]);
	input_check_name(VARSIZE_ANY_EXHDR(event->stream), MAX_STREAM_BYTES, KEY_PLACE("stream", row));
	event->type = DatumGetTextPP(values[FIELD_TYPE]);
	command_check_type(event->type, KEY_PLACE("type", row));

	event->data = nulls[FIELD_DATA] ? event_empty_object()
									: read_document(source, FIELD_DATA, values[FIELD_DATA], row);
	event->metadata = nulls[FIELD_METADATA] ? event_empty_object()
											: read_metadata(source, values[FIELD_METADATA], row);
	if (!nulls[FIELD_TAGS])
		tag_count = input_label_array(values[FIELD_TAGS], MAX_TAGS, &tags, KEY_PLACE("tags", row));
	event->tags = command_tag_array(tags, tag_count);

	event->recorded_at = nulls[FIELD_RECORDED_AT] ? GetCurrentTimestamp()
												  : DatumGetTimestampTz(values[FIELD_RECORDED_AT]);
	if (TIMESTAMP_NOT_FINITE(event->recorded_at))
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, KEY_PLACE("recorded_at", row),
					 "must be finite");
	if (nulls[FIELD_EVENT_ID])
		event_id_generate(&event->event_id, GetCurrentTimestamp());
	else
		event->event_id =
			*DatumGetUUIDP(convert(source, FIELD_EVENT_ID, values[FIELD_EVENT_ID], row));
}

static int64
read_position(ImportSource *source, Datum value, bool null)
{
	Oid type = source->types[FIELD_POSITION];
	int64 position;

	if (null)
		refuse_null_position(source);
	position = type == INT8OID	 ? DatumGetInt64(value)
			   : type == INT4OID ? DatumGetInt32(value)
								 : DatumGetInt16(value);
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
	MemoryContext caller = CurrentMemoryContext;
	int count;

	SPI_freetuptable(source->rows);
	SPI_cursor_fetch(source->portal, true, capacity);
	MemoryContextSwitchTo(caller);
	source->rows = SPI_tuptable;
	count = (int) SPI_processed;

	for (int i = 0; i < count; i++)
	{
		Datum values[FIELD_COUNT];
		bool nulls[FIELD_COUNT];

		heap_deform_tuple(source->rows->vals[i], source->rows->tupdesc, values, nulls);
		positions[i] = read_position(source, values[FIELD_POSITION], nulls[FIELD_POSITION]);
		read_event(source, &events[i], values, nulls, SOURCE_ROW_PLACE(positions[i]));
	}
	if (count == 0)
		SPI_cursor_close(source->portal);
	return count;
}
