/*
 * import.h
 *		Moving in: appends another store's history to a tenant's log.
 */
#ifndef EVENTLOOM_IMPORT_H
#define EVENTLOOM_IMPORT_H

/* Imports the rows above the last position imported so far. Returns how many. */
extern int64 import_history(text *tenant, Oid source);

#endif
