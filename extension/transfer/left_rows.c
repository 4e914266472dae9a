/*
 * left_rows.c
 *		Tells a copy of a tenant's protected rows from rows that a move left behind.
 *
 * Rows that were left exist nowhere else, and their users must be able to fetch
 * them. 0.1.0 always left them, and kept no record of its moves. Nor has a
 * routing database any, although all of its tenants are "moved".
 */
#include "postgres.h"

#include "store/catalog.h"
#include "store/privileged.h"
#include "transfer/left_rows.h"

bool
left_rows_travel(const text *tenant)
{
	static Statement travel = {"SELECT EXISTS (SELECT FROM eventloom.tenant_moves "
							   "WHERE tenant = $1 AND NOT rows_left)"};

	return catalog_storage_format() != STORAGE_FORMAT_0_1 &&
		   DatumGetBool(privileged_value(&travel, ARGUMENTS(TEXT_ARGUMENT(tenant))).value);
}
