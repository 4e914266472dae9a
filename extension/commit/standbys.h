/*
 * standbys.h
 *		A reader's wait for the synchronous standbys.
 */
#ifndef EVENTLOOM_STANDBYS_H
#define EVENTLOOM_STANDBYS_H

#include "access/xlogdefs.h"

extern void standbys_init(void);

/* Whether the server has any, connected or not. */
extern bool standbys_configured(void);

/* The position up to which they have flushed. Invalid until they have first answered. */
extern XLogRecPtr standbys_flush_position(void);

/* Returns when they have the commit of `writer`, which must be flushed here. */
extern void standbys_wait(TransactionId writer);

/* For writers: attach before the commit. */
extern void standbys_attach(void);

/* Spares readers work: all transactions before `oldest_running` ended at or before `position`. */
extern void standbys_advance_horizon(TransactionId oldest_running, XLogRecPtr position);

#endif
