/*
 * module.c
 *		Loading of the library: settings and callbacks.
 *
 * The library loads at first use. Preloading adds the background workers, and
 * reserves the shared memory.
 */
#include "postgres.h"

#include "fmgr.h"
#include "utils/guc.h"

#include "base/attempts.h"
#include "commit/counters.h"
#include "commit/group_commit.h"
#include "commit/old_readers.h"
#include "commit/posts.h"
#include "commit/prepared.h"
#include "commit/standbys.h"
#include "commit/wakeup.h"
#include "definitions/upcast.h"
#include "log/append.h"
#include "log/metadata.h"
#include "log/on_commit.h"
#include "maintenance/chores.h"
#include "projections/crew.h"
#include "projections/finder.h"
#include "projections/inline.h"
#include "projections/launcher.h"
#include "projections/projections.h"
#include "projections/worker.h"
#include "store/catalog.h"
#include "store/envelope.h"
#include "tenancy/fence.h"
#include "tenancy/scope.h"
#include "tenancy/turns.h"
#include "transfer/left_rows.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

static bool
has_async_projections(void)
{
	return projections_exist(PROJECTION_ASYNC);
}

static bool
has_inline_projections(void)
{
	return projections_exist(PROJECTION_INLINE);
}

void
_PG_init(void)
{
	/* These let earlier folders reach later ones without including them. */
	envelope_hook = upcast;
	append_hook = inline_project;
	append_has_handlers_hook = has_inline_projections;
	wakeup_needs_runners_hook = has_async_projections;
	worker_chores_hook = (WorkerChores){chores_are_needed, chores_do_some};
	fence_rows_travel_hook = left_rows_travel;

	catalog_init();
	scope_init();
	counters_init();
	standbys_init();
	old_readers_init();
	group_commit_init();
	turns_init();
	posts_init();
	on_commit_init();
	metadata_init();
	wakeup_init();
	agenda_init();
	prepared_init();
	attempts_init();
	finder_init();
	crew_init();
	chores_init();
	launcher_init();
	MarkGUCPrefixReserved("eventloom");
}
