/*
 * visibility.h
 *		Refuses to run inline handlers on a snapshot that is too old for them.
 */
#ifndef EVENTLOOM_VISIBILITY_H
#define EVENTLOOM_VISIBILITY_H

/*
 * Raises 40001 if the transaction's snapshot may hide rows that inline handlers
 * wrote for the tenant. The caller holds the tenant's lock, and `head` is the
 * last offset of its log.
 */
extern void visibility_require_read_models(const text *tenant, int64 head);

#endif
