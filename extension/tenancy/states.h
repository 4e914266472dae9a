/*
 * states.h
 *		The states of a tenant, and what each allows.
 */
#ifndef EVENTLOOM_STATES_H
#define EVENTLOOM_STATES_H

typedef enum TenantState
{
	TENANT_UNKNOWN, /* it has no row */
	TENANT_PROVISIONING,
	TENANT_ACTIVE,
	TENANT_SUSPENDED,
	TENANT_MOVED,
	TENANT_DELETED
} TenantState;

typedef enum TenantAction
{
	ACTION_APPEND,
	ACTION_READ,  /* the read functions, projections and claims */
	ACTION_WRITE, /* protected tables and checkpoints, which do not take the tenant's lock */
	ACTION_ERASE,
	ACTION_IMPORT_EVENTS,
	ACTION_LOAD, /* storing an export, or the copy that a move makes */
	ACTION_EXPORT,
	ACTION_ACTIVATE,
	ACTION_SUSPEND,
	ACTION_MOVE,
	ACTION_GRANT,
	ACTION_DECIDE, /* on retention */
	ACTION_DELETE
} TenantAction;

extern const char *states_name(TenantState state);

/* TENANT_UNKNOWN for any other text. */
extern TenantState states_parse(const text *name);

extern bool states_allow(TenantState state, TenantAction action);

/* Both raise LM005: the first unless the state allows the action, the second always. */
extern void states_require(const text *tenant, TenantState state, TenantAction action);
extern void states_refuse(const text *tenant, TenantState state);

#endif
