/*
 * projections.h
 *		The registered projections, as last committed.
 */
#ifndef EVENTLOOM_PROJECTIONS_H
#define EVENTLOOM_PROJECTIONS_H

#include "nodes/pg_list.h"

#include "base/name.h"
#include "store/event.h"

typedef enum ProjectionMode
{
	PROJECTION_ASYNC,
	PROJECTION_INLINE,
	PROJECTION_EXTERNAL,
	PROJECTION_GROUP,
	PROJECTION_MODE_COUNT
} ProjectionMode;

typedef struct Projection
{
	text *name;
	int32 version;
	ProjectionMode mode;
	text *handler;	/* qualified and quoted; NULL for a consumer */
	text **types;	/* with the other names that upcasters give them */
	int type_count; /* 0: all types */
	Oid owner;		/* InvalidOid for a consumer without run_as, or if it was dropped under 0.1.0 */
	char *search_path;
	bool skip_erased;
	bool trace;
} Projection;

/* The first three arguments of most queries about a projection's progress. */
#define PROGRESS_ARGUMENTS(tenant, projection) \
	TEXT_ARGUMENT(tenant), TEXT_ARGUMENT((projection)->name), INT4_ARGUMENT((projection)->version)

/* Cached: cheap enough for every append. */
extern bool projections_exist(ProjectionMode mode);

/* By name and version, in the current memory context. */
extern List *projections_list(ProjectionMode mode);

/* NULL if there is none; for the second, if it has another mode too. */
extern Projection *projections_find_any(const text *name, int32 version);
extern Projection *projections_find(ProjectionMode mode, const text *name, int32 version);

/* Raises an error unless it exists with this mode, and the current role may move it. */
extern Projection *projections_require_consumer(ProjectionMode mode, const text *name,
												int32 version);

static inline bool
projections_wants(const Projection *projection, const Event *event)
{
	return (projection->type_count == 0 ||
			name_in_list(event->type, projection->types, projection->type_count)) &&
		   !(projection->skip_erased && event->data == (Datum) 0);
}

#endif
