/*
 * capture.c
 *		Turns the change of a row into events.
 *
 * Columns are found by name, as their numbers differ between partitions and
 * after a restore. The names follow a rename (ddl.c). One that is gone is an
 * error: after a rename that we missed, an excluded column would be published.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "base/name.h"
#include "capture/capture.h"
#include "capture/order.h"
#include "capture/publish.h"
#include "tenancy/scope.h"

typedef struct CapturedRow
{
	HeapTuple version;
	text *tenant;
	text *stream;
	Jsonb *columns;
} CapturedRow;

/* A key must name the same stream in every session. */
static const char *const output_settings[][2] = {
	{"TimeZone", "UTC"},		 {"DateStyle", "ISO"},	  {"IntervalStyle", "postgres"},
	{"extra_float_digits", "1"}, {"bytea_output", "hex"},
};

/* The row with NULL for its excluded columns, so that they are neither fetched nor converted. */
static HeapTuple
blank_excluded(const Capture *capture, HeapTuple row, text **excluded, int count)
{
	TupleDesc columns = RelationGetDescr(capture->table);
	Datum *values = palloc(columns->natts * sizeof(Datum));
	bool *nulls = palloc(columns->natts * sizeof(bool));

	heap_deform_tuple(row, columns, values, nulls);
	for (int i = 0; i < columns->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(columns, i);
		const char *name = NameStr(column->attname);

		nulls[i] |= column->attisdropped;
		for (int e = 0; e < count; e++)
			nulls[i] |= name_is(excluded[e], name) && strcmp(name, capture->tenant_column) != 0;
	}
	return heap_form_tuple(columns, values, nulls);
}

/* A cast of the type's owner can run here, so it does with the rights of the row's writer. */
static Jsonb *
row_as_json(const Capture *capture, HeapTuple row)
{
	Relation table = capture->table;
	Author current = author_current();
	RunAs previous = author_begin(capture->writer != NULL ? &capture->writer->author : &current);
	FmgrInfo convert;
	Datum document;

	for (size_t i = 0; i < lengthof(output_settings); i++)
		set_config_option(output_settings[i][0], output_settings[i][1], PGC_USERSET, PGC_S_SESSION,
						  GUC_ACTION_SAVE, true, 0, false);

	/* to_jsonb takes its argument's type from the expression that calls it. */
	fmgr_info(F_TO_JSONB, &convert);
	convert.fn_expr = (Node *) makeFuncExpr(
		F_TO_JSONB, JSONBOID, list_make1(makeNullConst(table->rd_rel->reltype, -1, InvalidOid)),
		InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL);
	document = FunctionCall1(&convert, heap_copy_tuple_as_datum(row, RelationGetDescr(table)));
	run_as_end(previous);
	return DatumGetJsonbP(document);
}

static JsonbValue *
column_value(const Capture *capture, Jsonb *row, const text *column)
{
	JsonbValue *value = getKeyJsonValueFromContainer(&row->root, VARDATA_ANY(column),
													 (int) VARSIZE_ANY_EXHDR(column), NULL);

	if (value == NULL)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_COLUMN),
						errmsg("captured table \"%s\" no longer has the column \"%.*s\"",
							   RelationGetRelationName(capture->table), NAME_FORMAT(column)),
						errhint("Call eventloom.capture_table() again with the new names.")));
	return value;
}

/* A string as it is; anything else as JSON. */
static char *
as_text(JsonbValue *value)
{
	if (value->type == jbvString)
		return pnstrdup(value->val.string.val, value->val.string.len);
	return JsonbToCString(NULL, &JsonbValueToJsonb(value)->root, 0);
}

static text *
checked_name(const Capture *capture, const char *name, const char *what, int limit)
{
	input_check_name(
		strlen(name), limit,
		&(Place){psprintf("the %s of a row of", what), RelationGetRelationName(capture->table)});
	return cstring_to_text(name);
}

static text *
row_stream(const Capture *capture, Jsonb *row)
{
	JsonbParseState *builder = NULL;
	JsonbValue *key = NULL;
	text **columns = NULL;
	int count = event_labels(capture->key_columns, &columns);

	if (count == 1)
		key = column_value(capture, row, columns[0]);
	else
	{
		pushJsonbValue(&builder, WJB_BEGIN_ARRAY, NULL);
		for (int i = 0; i < count; i++)
			pushJsonbValue(&builder, WJB_ELEM, column_value(capture, row, columns[i]));
		key = pushJsonbValue(&builder, WJB_END_ARRAY, NULL);
	}
	return checked_name(capture, psprintf("%s%s", capture->stream_prefix, as_text(key)), "stream",
						MAX_STREAM_BYTES);
}

static text *
row_tenant(const Capture *capture, Jsonb *row)
{
	JsonbValue *value;

	if (capture->tenant_column[0] == '\0')
		return publish_scope(capture);
	value = column_value(capture, row, cstring_to_text(capture->tenant_column));
	if (value->type == jbvNull)
		ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
						errmsg("the tenant of a row of \"%s\" must not be NULL",
							   RelationGetRelationName(capture->table))));
	return checked_name(capture, as_text(value), "tenant", MAX_TENANT_BYTES);
}

/* A generated column that is not stored has no value in the row, and would seem to be NULL. */
static Datum
without_virtual_columns(Relation table, Datum document)
{
	for (int i = 0; i < RelationGetNumberOfAttributes(table); i++)
	{
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table), i);

		if (column->attgenerated != '\0' && column->attgenerated != ATTRIBUTE_GENERATED_STORED)
			document = DirectFunctionCall2(jsonb_delete, document,
										   CStringGetTextDatum(NameStr(column->attname)));
	}
	return document;
}

/*
 * The tenant whose removal from this database is running this code, or NULL. A
 * removal runs triggers and cascades confined to the tenant. They may insert
 * and update as well, and must leave no event behind.
 */
static text *
tenant_being_removed(void)
{
	Oid grantee;
	text *tenant = InSecurityRestrictedOperation() ? scope_range(&grantee) : NULL;
	TenantState state = tenant != NULL ? tenants_state(tenant) : TENANT_UNKNOWN;

	return state == TENANT_DELETED || state == TENANT_MOVED ? tenant : NULL;
}

/* It needs no column, so that an outdated capture cannot hold up a removal. */
static bool
is_part_of_removal(const Capture *capture, Jsonb *row)
{
	text *removed = tenant_being_removed();

	if (removed == NULL)
		return false;
	if (capture->tenant_column[0] != '\0' &&
		get_attnum(RelationGetRelid(capture->table), capture->tenant_column) == InvalidAttrNumber)
		return true;
	return name_equals(row_tenant(capture, row), removed);
}

/* NULL if there is no row, or it is to make no event. */
static CapturedRow *
capture_row(const Capture *capture, HeapTuple row)
{
	text **excluded = NULL;
	int excluded_count;
	CapturedRow *captured;
	Jsonb *document;

	if (row == NULL)
		return NULL;
	excluded_count = event_labels(capture->excluded_columns, &excluded);
	document = row_as_json(capture, blank_excluded(capture, row, excluded, excluded_count));
	if (is_part_of_removal(capture, document))
		return NULL;
	for (int i = 0; i < excluded_count; i++)
		(void) column_value(capture, document, excluded[i]);

	captured = palloc(sizeof(CapturedRow));
	captured->version = row;
	captured->tenant = row_tenant(capture, document);
	captured->stream = row_stream(capture, document);
	captured->columns = DatumGetJsonbP(DirectFunctionCall2(
		jsonb_delete_array, without_virtual_columns(capture->table, PointerGetDatum(document)),
		capture->excluded_columns));
	return captured;
}

static void
add_image(JsonbParseState **builder, const char *key, const CapturedRow *row)
{
	JsonbValue value = {jbvString, .val.string = {(int) strlen(key), (char *) key}};

	if (row == NULL)
		return;
	pushJsonbValue(builder, WJB_KEY, &value);
	JsonbToJsonbValue(row->columns, &value);
	pushJsonbValue(builder, WJB_VALUE, &value);
}

static void
append_change(const Capture *capture, const char *type, const CapturedRow *old,
			  const CapturedRow *new, bool leaves_stream)
{
	const CapturedRow *row = new != NULL ? new : old;
	Queued queued = {.command.tenant = row->tenant};
	JsonbParseState *builder = NULL;
	Jsonb *data;

	if (!publish_admit(capture, row->tenant, old != NULL, &queued.author))
		return;
	order_admit(capture, row->tenant, row->stream, old != NULL ? old->version : NULL,
				new != NULL ? new->version : NULL);

	pushJsonbValue(&builder, WJB_BEGIN_OBJECT, NULL);
	add_image(&builder, "old", old);
	add_image(&builder, "new", new);
	data = JsonbValueToJsonb(pushJsonbValue(&builder, WJB_END_OBJECT, NULL));
	if (VARSIZE(data) > MAX_APPEND_BYTES)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("the event of a captured row is larger than 64 MiB as jsonb"),
						errhint("Have eventloom.capture_table() exclude the large columns.")));
	command_single_event(&queued.command, row->stream, EXPECT_ANY, cstring_to_text(type), data);
	publish(capture, &queued,
			old == NULL		? ROW_ARRIVES
			: leaves_stream ? ROW_MOVES_ON
							: ROW_CHANGES);
}

void
capture_change(const Capture *capture, HeapTuple old_row, HeapTuple new_row)
{
	CapturedRow *old = capture_row(capture, old_row);
	CapturedRow *new = capture_row(capture, new_row);

	if (old != NULL && new != NULL && name_equals(old->tenant, new->tenant) &&
		name_equals(old->stream, new->stream))
	{
		if (compareJsonbContainers(&old->columns->root, &new->columns->root) != 0)
			append_change(capture, "RowUpdated", old, new, false);
		return;
	}

	/* An update that moves a row to another partition arrives as a delete and an insert. */
	if (old != NULL)
		append_change(capture, "RowDeleted", old, NULL,
					  new != NULL || HeapTupleHeaderIndicatesMovedPartitions(old_row->t_data));
	if (new != NULL)
		append_change(capture, "RowInserted", NULL, new, false);
}
