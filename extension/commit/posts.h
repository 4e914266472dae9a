/*
 * posts.h
 *		The tenants that this transaction puts on the agenda when it ends.
 *
 * A rollback posts them too: the transaction may have taken a tenant off a
 * list because of what it had written itself.
 */
#ifndef EVENTLOOM_POSTS_H
#define EVENTLOOM_POSTS_H

#include "commit/agenda.h"

/* Call it before on_commit_init, so that a PREPARE stores its queue before it notes the posts. */
extern void posts_init(void);

/* As agenda_deliver; a NULL tenant stands for all. */
extern void posts_add(AgendaKey key, const text *tenant, bool timed);

/* Delivers them now as well, so that the transaction finds the work that it has made. */
extern void posts_deliver_early(void);

#endif
