/*
 * append.h
 *		The one way in which events enter a tenant's log.
 */
#ifndef EVENTLOOM_APPEND_H
#define EVENTLOOM_APPEND_H

#include "log/command.h"
#include "store/event_writer.h"
#include "tenancy/tenants.h"

/*
 * Stores the command and completes its events into envelopes. Returns true if
 * it was a retry, and the events are the original ones. The caller has checked
 * the role and the scope, and provides a memory context that it will reset.
 */
extern bool append_execute(AppendCommand *command);

/*
 * Encloses the storing of each batch, which `store` does, under the tenant's
 * lock. `head` is the offset before the batch. Inline projections run here.
 */
typedef void (*AppendHook)(const text *tenant, int64 head, void (*store)(void *batch), void *batch);
extern AppendHook append_hook;
extern bool (*append_has_handlers_hook)(void);

/*
 * Whether storing events can run a handler, a trigger or an expression of a user's. The answer
 * holds to the end of the transaction, unless that adds one itself.
 */
extern bool append_runs_user_code(void);

/* It rises whenever this process takes a tenant's lock. */
extern uint64 append_locks_taken;

/* These raise LM006 if `last`, which may be NULL, ends its stream; and LM001. */
extern void append_require_open(const Event *last);
extern void append_refuse_version(const AppendEntry *entry, int64 version)
	__attribute__((noreturn));

/* The steps of append_execute, for an import, which numbers events itself. */
extern TenantState append_lock_tenant(const text *tenant);
extern int64 append_head_offset(EventReader *reader, int events_to_come);
extern void append_store(EventWriter *writer, Event *events, int count);

#endif
