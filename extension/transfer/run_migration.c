/*
 * run_migration.c
 *		SQL: a migration's statements, with the rights of one role and no more.
 *
 * The router connects as a superuser. After a plain SET ROLE, the statements and
 * any code that they set off could take those rights back with RESET ROLE.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/guc.h"

#include "tenancy/run_as.h"

PG_FUNCTION_INFO_V1(eventloom_run_migration);

/* _run_migration(role, search_path, statements) */
Datum
eventloom_run_migration(PG_FUNCTION_ARGS)
{
	char *name = text_to_cstring(PG_GETARG_TEXT_PP(0));
	int setting_level;
	RunAs previous;
	Oid role;

	/* A grant of all functions in the schema must not hand out every role's rights. */
	if (!superuser())
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, "_run_migration");
	role = get_role_oid(name, false);

	/* A projection's registrant and the audit's actor are the role that the session has set. */
	setting_level = NewGUCNestLevel();
	set_config_option("role", name, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	previous = run_as_begin(role, NULL, text_to_cstring(PG_GETARG_TEXT_PP(1)));
	run_as_make_constraints_immediate();

	SPI_connect();
	if (SPI_execute(text_to_cstring(PG_GETARG_TEXT_PP(2)), false, 0) < 0)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("a migration cannot control transactions, or COPY to or from the client")));
	SPI_finish();

	run_as_end(previous);
	AtEOXact_GUC(false, setting_level);
	PG_RETURN_VOID();
}
