/*
 * series.h
 *		The end of a series: a tenant's events by offset, or a stream's by version.
 *
 * Each function takes a cursor whose search has the series' names as its only
 * conditions, and the column that numbers the rows. It leaves those conditions in place.
 * It looks only above the cursor's floor, for below that, removals have left gaps.
 */
#ifndef EVENTLOOM_SERIES_H
#define EVENTLOOM_SERIES_H

#include "store/cursor.h"

#define SERIES_UNBOUNDED PG_INT64_MAX

/* Goes to the last row that the cursor's snapshot sees. It may miss one below the floor. */
extern bool series_last(Cursor *cursor, int column);

/*
 * A number beyond which the cursor's snapshot sees nothing, so that a scan can stay
 * clear of what aborted appends have left. SERIES_UNBOUNDED if they left little.
 */
extern int64 series_bound(Cursor *cursor, int column);

/*
 * `own` numbers a row that this transaction wrote. If the snapshot misses rows that
 * others committed before it, returns the number of the last of those; otherwise
 * SERIES_UNBOUNDED. `latest_floor` is by the latest commits. The cursor keeps its place.
 */
extern int64 series_hidden(const Cursor *cursor, int column, int64 own, int64 latest_floor);

#endif
