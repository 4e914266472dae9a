/*
 * prepared.h
 *		Keeps the posts of prepared transactions until those have ended.
 */
#ifndef EVENTLOOM_PREPARED_H
#define EVENTLOOM_PREPARED_H

#include "datatype/timestamp.h"

/* Before a PREPARE. After it, prepared_note cannot fail. */
extern void prepared_make_room(void);

/* False if there is no room for more, and so the transaction is noted for every tenant. */
extern bool prepared_note(TransactionId transaction, const char *tenant);

/* Delivers the posts of those that have ended. Returns whether this database has others. */
extern bool prepared_collect(void);

/* Transactions that were prepared until then may not have been noted. */
extern TimestampTz prepared_known_since(void);

extern void prepared_init(void);

#endif
