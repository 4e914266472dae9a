/*
 * catalog.h
 *		Finds and opens the tables and indexes that C code accesses directly.
 */
#ifndef EVENTLOOM_CATALOG_H
#define EVENTLOOM_CATALOG_H

#include "access/attnum.h"
#include "storage/lockdefs.h"
#include "utils/relcache.h"

#include "store/columns.h"

typedef enum StoreTable
{
	TABLE_STORE,
	TABLE_TENANTS,
	TABLE_TENANT_GRANTS,
	TABLE_EVENTS,
	TABLE_EVENT_TAGS,
	TABLE_IMPORTED_POSITIONS,
	TABLE_SNAPSHOTS,
	TABLE_PROJECTIONS,
	TABLE_AUDIT,
	TABLE_DEFINED_TYPES, /* the schema of 0.1.0 ends before this */
	TABLE_TYPES_REQUIRED,
	TABLE_UPCASTERS,
	TABLE_LOG_STARTS,
	TABLE_REMOVED_STREAMS,
	TABLE_ARCHIVED_STREAMS,
	TABLE_ARCHIVE_SEGMENTS,
	TABLE_ARCHIVE_KEYS,
	TABLE_COUNT
} StoreTable;

typedef enum StoreIndex
{
	INDEX_STORE,
	INDEX_TENANTS,
	INDEX_TENANT_GRANTS,
	INDEX_EVENTS_BY_OFFSET,
	INDEX_EVENTS_BY_STREAM,
	INDEX_EVENTS_BY_APPEND_ID,
	INDEX_EVENT_TAGS,
	INDEX_IMPORTED_POSITIONS,
	INDEX_SNAPSHOTS,
	INDEX_PROJECTIONS,
	INDEX_LOG_STARTS,
	INDEX_REMOVED_STREAMS,
	INDEX_ARCHIVED_STREAMS,
	INDEX_ARCHIVE_SEGMENTS,
	INDEX_ARCHIVE_KEYS,
	INDEX_COUNT
} StoreIndex;

/*
 * A storage format is all that the library assumes of the schema: its tables,
 * and the internal functions that C calls. Releases that change neither share one.
 */
#define STORAGE_FORMAT_0_1 1
#define STORAGE_FORMAT_CURRENT 2

/* The attribute number of each of a table's columns in columns.h. */
typedef struct TableLayout
{
	int count;
	AttrNumber attributes[MAX_TABLE_COLUMNS];
} TableLayout;

extern void catalog_init(void);

/* The format of this database's schema. Raises 55000 if the library does not know it. */
extern int catalog_storage_format(void);

/*
 * Opens a table, having checked that the installed extension and the table are
 * what this library expects. Close it with table_close(table, NoLock).
 */
extern Relation catalog_open_table(StoreTable table, LOCKMODE lock);

/* Opens an index of a table that is open. Close it with index_close(index, NoLock). */
extern Relation catalog_open_index(StoreIndex index, LOCKMODE lock);

/* Of a table that is open; valid while it is. */
extern const TableLayout *catalog_layout(Relation relation);

extern Oid catalog_table_oid(StoreTable table);

/* False in the schema of a release that lacks it, and in a script that has yet to make it. */
extern bool catalog_has_table(StoreTable table);

/*
 * Whether an insert into an open table needs the executor: for an index or NOT NULL that
 * is not ours, or any CHECK or INSERT trigger. Raises 55000 for a rule on INSERT.
 */
extern bool catalog_is_customized(StoreTable table, Relation relation);

/*
 * A number that changes whenever the definition of one of these tables does,
 * or a row of one that has the trigger eventloom._invalidate().
 */
extern uint64 catalog_generation(void);

#endif
