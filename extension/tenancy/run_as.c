/*
 * run_as.c
 *		Runs a user's code with that user's rights, in one tenant.
 *
 * The session may be a superuser's. As for the index functions that VACUUM
 * calls, the operation is restricted: the code can leave nothing behind for the
 * session to run later, be it a setting, a temporary object or a deferred trigger.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/rel.h"

#include "tenancy/run_as.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_execute_as_owner);

static RunAs
become(Oid role, const text *tenant, const char *search_path, int context)
{
	RunAs previous;

	GetUserIdAndSecContext(&previous.caller, &previous.context);
	SetUserIdAndSecContext(role,
						   context | SECURITY_LOCAL_USERID_CHANGE | SECURITY_RESTRICTED_OPERATION);
	previous.setting_level = NewGUCNestLevel();
	scope_confine(tenant);
	set_config_option("search_path", search_path, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true,
					  0, false);
	return previous;
}

RunAs
run_as_begin(Oid role, const text *tenant, const char *search_path)
{
	return become(role, tenant, search_path, 0);
}

void
run_as_end(RunAs previous)
{
	AtEOXact_GUC(false, previous.setting_level);
	SetUserIdAndSecContext(previous.caller, previous.context);
}

uint64
run_as_table_owner(Oid table, const text *tenant, const char *statement)
{
	Relation relation = relation_open(table, RowExclusiveLock);
	Datum argument = PointerGetDatum(tenant);
	Oid type = TEXTOID;
	uint64 rows;

	/* The table's triggers were written for the usual path. */
	RunAs previous = become(relation->rd_rel->relowner, tenant,
							GetConfigOptionResetString("search_path"), SECURITY_NOFORCE_RLS);

	relation_close(relation, NoLock);
	SPI_connect();
	SPI_execute_with_args(statement, 1, &type, &argument, NULL, false, 0);
	rows = SPI_processed;
	SPI_finish();
	run_as_end(previous);
	return rows;
}

/* _execute_as_owner(table, tenant, statement) */
Datum
eventloom_execute_as_owner(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64((int64) run_as_table_owner(PG_GETARG_OID(0), PG_GETARG_TEXT_PP(1),
											   text_to_cstring(PG_GETARG_TEXT_PP(2))));
}
