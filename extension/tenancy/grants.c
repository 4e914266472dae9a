/*
 * grants.c
 *		The tenancy mode and the tenant grants, as last committed.
 *
 * Like privileges, these ignore the transaction's snapshot: a revocation also
 * binds a transaction that began before it.
 */
#include "postgres.h"

#include "access/table.h"
#include "utils/acl.h"
#include "utils/snapmgr.h"

#include "base/name.h"
#include "store/cursor.h"
#include "tenancy/grants.h"

bool
grants_are_needed(void)
{
	Relation table = catalog_open_table(TABLE_STORE, AccessShareLock);
	Cursor cursor;
	bool null;
	bool multi_tenant;

	cursor_open(&cursor, table, INDEX_STORE, SnapshotSelf);
	multi_tenant = cursor_next(&cursor, ForwardScanDirection) &&
				   DatumGetBool(cursor_value(&cursor, STORE_MULTI_TENANT, &null));
	cursor_close(&cursor);
	table_close(table, NoLock);
	return multi_tenant;
}

/* The tenant of the next grant that counts for the role, or NULL. */
static const text *
next_grant(Cursor *cursor, Oid role)
{
	bool null;

	while (cursor_next(cursor, ForwardScanDirection))
		if (has_privs_of_role(role, DatumGetObjectId(cursor_value(cursor, GRANTS_ROLE, &null))))
			return DatumGetTextPP(cursor_value(cursor, GRANTS_TENANT, &null));
	return NULL;
}

bool
grants_allow(const text *tenant, Oid role)
{
	Relation table = catalog_open_table(TABLE_TENANT_GRANTS, AccessShareLock);
	Cursor cursor;
	bool granted;

	cursor_open(&cursor, table, INDEX_TENANT_GRANTS, SnapshotSelf);
	cursor_where_name(&cursor, GRANTS_TENANT, BTEqualStrategyNumber, tenant);
	granted = next_grant(&cursor, role) != NULL;
	cursor_close(&cursor);
	table_close(table, NoLock);
	return granted;
}

text *
grants_only_tenant(Oid role)
{
	Relation table = catalog_open_table(TABLE_TENANT_GRANTS, AccessShareLock);
	text *only = NULL;
	const text *tenant;
	Cursor cursor;

	cursor_open(&cursor, table, INDEX_TENANT_GRANTS, SnapshotSelf);
	while ((tenant = next_grant(&cursor, role)) != NULL)
	{
		if (only == NULL)
			only = name_copy(tenant);
		else if (!name_equals(only, tenant))
		{
			only = NULL;
			break;
		}
	}
	cursor_close(&cursor);
	table_close(table, NoLock);
	return only;
}
