/*
 * export_source.h
 *		Reads an export from a table, for an import or a restore.
 *
 * The source may be a view, so it is read with the caller's rights: once to
 * compare it with its trailer, and once to store it. Both need an SPI connection.
 */
#ifndef EVENTLOOM_EXPORT_SOURCE_H
#define EVENTLOOM_EXPORT_SOURCE_H

#include "utils/jsonb.h"

#include "store/privileged.h"

/* The query for the source's records. */
extern char *export_source_query(Oid source);

/* Returns the header, with the trailer's counts and checksum. */
extern Jsonb *export_source_verify(const char *query);

/* NULL unless the header has a string there. */
extern char *export_source_string(Jsonb *header, const char *key);

/*
 * Stores the records in a tenant that is provisioning, and returns the number of
 * events. `store` gets the tenant and an array of those that are neither events nor rows.
 */
extern int64 export_source_load(text *tenant, const char *query, Jsonb *header, Statement *store);

#endif
