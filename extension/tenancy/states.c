/*
 * states.c
 *		The states of a tenant, and what each allows.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "fmgr.h"
#include "utils/array.h"
#include "utils/builtins.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "tenancy/states.h"

PG_FUNCTION_INFO_V1(eventloom_states);

#define PROVISIONING (1 << TENANT_PROVISIONING)
#define ACTIVE (1 << TENANT_ACTIVE)
#define SUSPENDED (1 << TENANT_SUSPENDED)
#define MOVED (1 << TENANT_MOVED)
#define DELETED (1 << TENANT_DELETED)

/* The one table of these rules. SQL asks it by name, through eventloom._states(). */
static const struct
{
	const char *name;
	int states;
} actions[] = {
	[ACTION_APPEND] = {"append", ACTIVE},
	[ACTION_READ] = {"read", ACTIVE | SUSPENDED},
	[ACTION_WRITE] = {"write", PROVISIONING | ACTIVE | SUSPENDED},
	[ACTION_ERASE] = {"erase", ACTIVE | SUSPENDED},
	[ACTION_IMPORT_EVENTS] = {"import_events", PROVISIONING | ACTIVE},
	[ACTION_LOAD] = {"load", PROVISIONING | MOVED},
	[ACTION_EXPORT] = {"export", PROVISIONING | ACTIVE | SUSPENDED},
	[ACTION_ACTIVATE] = {"activate", PROVISIONING | ACTIVE | SUSPENDED},
	[ACTION_SUSPEND] = {"suspend", PROVISIONING | ACTIVE | SUSPENDED},
	[ACTION_MOVE] = {"move", ACTIVE | SUSPENDED},
	[ACTION_GRANT] = {"grant", PROVISIONING | ACTIVE | SUSPENDED | MOVED},
	[ACTION_DECIDE] = {"decide", PROVISIONING | ACTIVE | SUSPENDED | MOVED | DELETED},
	[ACTION_DELETE] = {"delete", SUSPENDED | MOVED | DELETED},
};

static const char *const state_names[] = {
	[TENANT_UNKNOWN] = "unknown", [TENANT_PROVISIONING] = "provisioning",
	[TENANT_ACTIVE] = "active",	  [TENANT_SUSPENDED] = "suspended",
	[TENANT_MOVED] = "moved",	  [TENANT_DELETED] = "deleted",
};

const char *
states_name(TenantState state)
{
	return state_names[state];
}

TenantState
states_parse(const text *name)
{
	for (size_t state = 0; state < lengthof(state_names); state++)
		if (name_is(name, state_names[state]))
			return (TenantState) state;
	return TENANT_UNKNOWN;
}

bool
states_allow(TenantState state, TenantAction action)
{
	return (actions[action].states & (1 << state)) != 0;
}

void
states_require(const text *tenant, TenantState state, TenantAction action)
{
	if (!states_allow(state, action))
		states_refuse(tenant, state);
}

void
states_refuse(const text *tenant, TenantState state)
{
	ereport(ERROR, (errcode(ERRCODE_TENANT_NOT_ACTIVE),
					errmsg("tenant \"%.*s\" is not active: it is %s", NAME_FORMAT(tenant),
						   states_name(state)),
					state == TENANT_UNKNOWN
						? errhint("An administrator can add it with eventloom.create_tenant().")
						: 0,
					state == TENANT_PROVISIONING || state == TENANT_SUSPENDED
						? errhint("An administrator can call eventloom.activate_tenant().")
						: 0));
}

/* _states(action): the names of the states that allow it */
Datum
eventloom_states(PG_FUNCTION_ARGS)
{
	Datum names[lengthof(state_names)];
	size_t action = 0;
	int count = 0;

	while (action < lengthof(actions) && !name_is(PG_GETARG_TEXT_PP(0), actions[action].name))
		action++;
	if (action == lengthof(actions))
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("argument \"action\" names nothing that a tenant's state decides")));
	for (size_t state = 0; state < lengthof(state_names); state++)
		if (states_allow((TenantState) state, (TenantAction) action))
			names[count++] = CStringGetTextDatum(state_names[state]);
	PG_RETURN_ARRAYTYPE_P(construct_array(names, count, TEXTOID, -1, false, TYPALIGN_INT));
}
