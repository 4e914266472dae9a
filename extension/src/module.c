/*
 * module.c
 *		Loading of the library: settings and callbacks.
 *
 * The library loads at first use. Preloading adds only the background workers.
 */
#include "postgres.h"

#include "fmgr.h"
#include "utils/guc.h"

#include "commit/group_commit.h"
#include "commit/wakeup.h"
#include "rules/batch.h"
#include "rules/scope.h"
#include "storage/catalog.h"
#include "workers/launcher.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	catalog_init();
	scope_init();
	group_commit_init();
	wakeup_init();
	batch_init();
	launcher_init();
	MarkGUCPrefixReserved("eventloom");
}
