/*
 * audit.c
 *		The record of administrative acts.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "storage/audit.h"
#include "storage/inserter.h"

text *
audit_actor(void)
{
	return cstring_to_text(GetUserNameFromId(GetOuterUserId(), false));
}

void
audit_record(const char *action, const text *tenant, Datum detail)
{
	Datum values[] = {TimestampTzGetDatum(GetCurrentTimestamp()), PointerGetDatum(audit_actor()),
					  CStringGetTextDatum(action), PointerGetDatum(tenant), detail};
	bool nulls[] = {false, false, false, tenant == NULL, false};

	inserter_insert_one(TABLE_AUDIT, values, nulls, lengthof(values));
}
