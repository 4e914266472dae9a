/*
 * import_events.h
 *		Moving in: appends another store's history to a tenant's log.
 */
#ifndef EVENTLOOM_IMPORT_EVENTS_H
#define EVENTLOOM_IMPORT_EVENTS_H

/* Imports the rows above the last position imported so far. Returns how many. */
extern int64 import_events(text *tenant, Oid relation_id);

#endif
