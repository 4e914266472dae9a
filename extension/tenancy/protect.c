/*
 * protect.c
 *		SQL: protect_table and unprotect_table.
 *
 * Each alters the table with the caller's rights, and only then writes the
 * manifest with ours, so that no role can do the second without the first.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "fmgr.h"
#include "utils/rel.h"

#include "store/catalog.h"
#include "store/privileged.h"
#include "tenancy/protect.h"

PG_FUNCTION_INFO_V1(eventloom_protect_table);
PG_FUNCTION_INFO_V1(eventloom_unprotect_table);
PG_FUNCTION_INFO_V1(eventloom_is_protecting);

/* While this is set, tables pass through states that the event triggers would report. */
static bool protecting;

const RowSecurityPolicy *
protect_tenant_policy(Relation table)
{
	ListCell *cell;

	if (table->rd_rsdesc != NULL)
		foreach(cell, table->rd_rsdesc->policies)
			if (strcmp(((RowSecurityPolicy *) lfirst(cell))->policy_name, TENANT_POLICY) == 0)
				return lfirst(cell);
	return NULL;
}

/* Runs a query that alters the table, and returns whether it changed anything. */
static bool
alter_as_caller(const char *query, Argument table, Argument column)
{
	Oid types[] = {table.type, column.type};
	Datum values[] = {table.value, column.value};
	char nulls[] = {table.null ? 'n' : ' ', column.null ? 'n' : ' '};
	bool was_protecting = protecting;
	bool changed;
	bool null;

	/* Refuses a schema that this library does not know. */
	(void) catalog_storage_format();
	SPI_connect();
	protecting = true;
	PG_TRY();
	{
		SPI_execute_with_args(query, lengthof(types), types, values, nulls, false, 0);
	}
	PG_FINALLY();
	{
		protecting = was_protecting;
	}
	PG_END_TRY();
	changed = DatumGetBool(SPI_getbinval(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1, &null));
	SPI_finish();
	return changed;
}

static void
list_table(Argument table, Argument column, bool altered)
{
	static Statement list = {"SELECT eventloom._list_table($1, $2, $3)"};

	privileged_value(&list, ARGUMENTS(table, column, ((Argument){BOOLOID, BoolGetDatum(altered)})));
}

Datum
eventloom_protect_table(PG_FUNCTION_ARGS)
{
	Argument table = {REGCLASSOID, PG_GETARG_DATUM(0), PG_ARGISNULL(0)};
	Argument column = {NAMEOID, PG_GETARG_DATUM(1), PG_ARGISNULL(1)};

	list_table(table, column,
			   alter_as_caller("SELECT eventloom._add_protection($1, $2)", table, column));
	PG_RETURN_VOID();
}

Datum
eventloom_unprotect_table(PG_FUNCTION_ARGS)
{
	Argument table = {REGCLASSOID, PG_GETARG_DATUM(0), PG_ARGISNULL(0)};
	Argument no_column = pointer_argument(NAMEOID, NULL);

	if (alter_as_caller("SELECT eventloom._remove_protection($1)", table, no_column))
		list_table(table, no_column, true);
	PG_RETURN_VOID();
}

Datum
eventloom_is_protecting(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(protecting);
}
