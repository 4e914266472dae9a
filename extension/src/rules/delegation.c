/*
 * delegation.c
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
#include "utils/guc.h"
#include "utils/rel.h"

#include "rules/delegation.h"
#include "rules/scope.h"

static Delegation
become(Oid role, const text *tenant, const char *search_path, int context)
{
	Delegation delegation;

	GetUserIdAndSecContext(&delegation.caller, &delegation.context);
	SetUserIdAndSecContext(role,
						   context | SECURITY_LOCAL_USERID_CHANGE | SECURITY_RESTRICTED_OPERATION);
	delegation.setting_level = NewGUCNestLevel();
	scope_confine(tenant);
	set_config_option("search_path", search_path, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true,
					  0, false);
	return delegation;
}

Delegation
delegation_begin(Oid role, const text *tenant, const char *search_path)
{
	return become(role, tenant, search_path, 0);
}

void
delegation_end(Delegation delegation)
{
	AtEOXact_GUC(false, delegation.setting_level);
	SetUserIdAndSecContext(delegation.caller, delegation.context);
}

uint64
delegation_execute_as_owner(Oid table, const text *tenant, const char *statement)
{
	Relation relation = relation_open(table, RowExclusiveLock);
	Datum argument = PointerGetDatum(tenant);
	Oid type = TEXTOID;
	uint64 rows;

	/* The table's triggers were written for the usual path. */
	Delegation delegation = become(relation->rd_rel->relowner, tenant,
								   GetConfigOptionResetString("search_path"), SECURITY_NOFORCE_RLS);

	relation_close(relation, NoLock);
	SPI_connect();
	SPI_execute_with_args(statement, 1, &type, &argument, NULL, false, 0);
	rows = SPI_processed;
	SPI_finish();
	delegation_end(delegation);
	return rows;
}
