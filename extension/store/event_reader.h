/*
 * event_reader.h
 *		Look-ups and scans in one tenant's events.
 *
 * All C code gets its events here, so where they are kept is this file's secret:
 * in the table, or in the archive. Removed events are passed over.
 * No privilege, scope or barrier is applied here. An event that is returned is
 * valid until the next call on the same reader that returns an event.
 */
#ifndef EVENTLOOM_EVENT_READER_H
#define EVENTLOOM_EVENT_READER_H

#include "utils/snapshot.h"

#include "store/event.h"

typedef struct EventReader EventReader;

/*
 * Under the tenant's lock pass SnapshotSelf: it sees the latest commits and
 * all of the transaction's own writes, and takes no predicate locks.
 */
extern EventReader *event_reader_open(const text *tenant, Snapshot snapshot);
extern void event_reader_close(EventReader *reader);

/* Opens now the indexes that an append searches, which would otherwise wait for their first use. */
extern void event_reader_open_indexes(EventReader *reader);

/* Single events; NULL if there is none. */
extern const Event *event_reader_at(EventReader *reader, int64 tenant_offset);
extern const Event *event_reader_first_of_append(EventReader *reader, const text *append_id);

/*
 * These three count removed events too, so they may have no contents. Of the head, only
 * the offset and the writer are sure. Of a stream's end, the type only if it is a mark.
 */
extern const Event *event_reader_head(EventReader *reader);
extern const Event *event_reader_last_of_stream(EventReader *reader, const text *stream);
extern const Event *event_reader_last_removed(EventReader *reader, const text *stream);

/* An offset up to this one that has no event has been removed. */
extern int64 event_reader_removed_through(EventReader *reader);

/* By the latest commits. */
extern bool event_reader_is_erased(const text *tenant, const text *stream);

/* The offset of the tenant's last event, or 0, for a caller without a reader. */
extern int64 event_reader_head_offset(const text *tenant, Snapshot snapshot, TransactionId *writer);

/* An offset beyond which the reader sees nothing; often just the largest bigint. */
extern int64 event_reader_log_bound(EventReader *reader);

/* A copy of the first stream's name that follows, or if inclusive equals, `name`; or NULL. */
extern text *event_reader_stream_after(EventReader *reader, const text *name, bool inclusive);

/* Scans, with inclusive bounds; event_reader_next continues the last one started. */
extern void event_reader_scan_log(EventReader *reader, int64 from_offset, int64 to_offset);
extern void event_reader_scan_log_backward(EventReader *reader, int64 from_offset, int64 to_offset);
extern void event_reader_scan_stream(EventReader *reader, const text *stream, int64 from_version,
									 int64 to_version, bool backward);
extern const Event *event_reader_next(EventReader *reader);

/*
 * Stores up to `capacity` offsets, going on from one, and returns how many. They come from the
 * tag's index entries alone: one may repeat, have no event, or have one without the tag.
 */
extern int event_reader_tagged(EventReader *reader, const text *tag, int64 from_offset,
							   bool backward, int64 *offsets, int capacity);

#endif
