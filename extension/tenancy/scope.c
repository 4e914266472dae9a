/*
 * scope.c
 *		Which tenant the current role is working in, and whether it may.
 *
 * Anyone can set eventloom.tenant, so its value is checked at each use, which
 * for a policy can be each row. What the check needs from tables and roles is
 * cached for the current role, and dropped by the same invalidation messages
 * that make a REVOKE take effect.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/syscache.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "store/catalog.h"
#include "tenancy/fence.h"
#include "tenancy/foreign_keys.h"
#include "tenancy/grants.h"
#include "tenancy/scope.h"
#include "tenancy/trigger_guard.h"
#include "tenancy/write_intent.h"

/* Settings, so that errors undo them and parallel workers inherit them. */
#define CONFINEMENT_SETTING "eventloom.confined_to"
#define PIN_SETTING "eventloom.pinned_scope"

static const char *const access_roles[] = {
	[ACCESS_READ] = "eventloom_reader",
	[ACCESS_WRITE] = "eventloom_writer",
	[ACCESS_ADMINISTER] = "eventloom_admin",
};

static char *tenant_setting;
static char *confinement_setting;
static char *pin_setting;

/* Only the event triggers read it, in SQL. */
static bool refuse_exposure;

static uint64 role_changes;

static struct
{
	uint64 generation;
	Oid role;
	bool multi_tenant;
	bool service;
	bool access[lengthof(access_roles)];
	char last_granted[MAX_TENANT_BYTES + 1]; /* both empty until looked up */
	char only_grant[MAX_TENANT_BYTES + 1];
} known;

static void
on_role_change(Datum arg, int cache, uint32 hash)
{
	role_changes++;
}

void
scope_init(void)
{
	DefineCustomStringVariable(TENANT_SETTING, "The tenant in scope.",
							   "eventloom.set_tenant() sets it for one transaction.",
							   &tenant_setting, "", PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomStringVariable(CONFINEMENT_SETTING, "The tenant that a running handler serves.",
							   NULL, &confinement_setting, "", PGC_SUSET, INTERNAL_SETTING, NULL,
							   NULL, NULL);
	DefineCustomStringVariable(PIN_SETTING, "The scope in which a captured table was written.",
							   NULL, &pin_setting, "", PGC_SUSET, INTERNAL_SETTING, NULL, NULL,
							   NULL);
	DefineCustomBoolVariable("eventloom.refuse_exposure",
							 "Refuses DDL that exposes a protected table, instead of warning.",
							 NULL, &refuse_exposure, false, PGC_SUSET, 0, NULL, NULL, NULL);
	CacheRegisterSyscacheCallback(AUTHOID, on_role_change, (Datum) 0);
	CacheRegisterSyscacheCallback(AUTHMEMROLEMEM, on_role_change, (Datum) 0);

	/* The owner of a database is a member of pg_database_owner. */
	CacheRegisterSyscacheCallback(DATABASEOID, on_role_change, (Datum) 0);
	fence_init();
}

static bool
inherits(Oid role, const char *group_name)
{
	Oid group = get_role_oid(group_name, true);

	return OidIsValid(group) && has_privs_of_role(role, group);
}

static void
refresh_known(void)
{
	Oid role = GetUserId();

	AcceptInvalidationMessages();
	while (known.role != role || known.generation != catalog_generation() + role_changes)
	{
		uint64 seen = catalog_generation() + role_changes;

		memset(&known, 0, sizeof(known));
		known.multi_tenant = grants_are_needed();
		known.service = inherits(role, "eventloom_service");
		for (size_t i = 0; i < lengthof(access_roles); i++)
			known.access[i] = inherits(role, access_roles[i]);
		known.generation = seen;
		known.role = role;
	}
}

bool
scope_has_access(Access access)
{
	refresh_known();
	return known.access[access];
}

void
scope_require_access(Access access)
{
	if (!scope_has_access(access))
		ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
						errmsg("permission denied: role \"%s\" does not have the rights of %s",
							   GetUserNameFromId(known.role, false), access_roles[access])));
}

bool
scope_is_multi_tenant(void)
{
	refresh_known();
	return known.multi_tenant;
}

/* The two functions below expect `known` to be fresh. */
static bool
is_allowed(const text *tenant)
{
	if (confinement_setting[0] != '\0')
		return name_is(tenant, confinement_setting);
	if (!known.multi_tenant)
		return name_is(tenant, DEFAULT_TENANT);
	if (VARSIZE_ANY_EXHDR(tenant) == 0 || VARSIZE_ANY_EXHDR(tenant) > MAX_TENANT_BYTES)
		return false;
	if (known.service || name_is(tenant, known.last_granted))
		return true;
	if (!grants_allow(tenant, known.role))
		return false;
	text_to_cstring_buffer(tenant, known.last_granted, sizeof(known.last_granted));
	return true;
}

/* The scope of a role that has set none; empty if it has none. */
static const char *
find_implied_tenant(void)
{
	if (confinement_setting[0] != '\0')
		return confinement_setting;
	if (!known.multi_tenant)
		return DEFAULT_TENANT;

	if (!known.service && known.only_grant[0] == '\0')
	{
		text *only = grants_only_tenant(known.role);

		if (only != NULL)
			text_to_cstring_buffer(only, known.only_grant, sizeof(known.only_grant));
	}
	return known.only_grant;
}

static const char *
implied_tenant(void)
{
	const char *tenant = find_implied_tenant();

	if (tenant[0] == '\0')
		ereport(
			ERROR,
			(errcode(ERRCODE_NO_TENANT_IN_SCOPE), errmsg("no tenant is in scope"),
			 foreign_keys_check_is_filtered()
				 ? errhint(
					   "To alter a protected table for all tenants, pass the statement to eventloom.run_as_owner().")
				 : errhint("Call eventloom.set_tenant() in the same transaction, or pass "
						   "its result as the tenant argument.")));
	return tenant;
}

/* The message is the same whether or not the tenant exists. */
static void
require_allowed(const text *tenant)
{
	if (is_allowed(tenant))
		return;
	if (VARSIZE_ANY_EXHDR(tenant) > MAX_TENANT_BYTES)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("setting \"%s\" is longer than %d bytes", TENANT_SETTING,
							   MAX_TENANT_BYTES)));
	if (confinement_setting[0] != '\0')
		ereport(ERROR, (errcode(ERRCODE_TENANT_NOT_ALLOWED),
						errmsg("a handler may not leave the tenant of its event")));
	if (!known.multi_tenant)
		ereport(ERROR, (errcode(ERRCODE_TENANT_NOT_ALLOWED),
						errmsg("tenant \"%.*s\" cannot be used in a single-tenant store",
							   NAME_FORMAT(tenant)),
						errhint("Leave the tenant out, or have an administrator call "
								"eventloom.enable_multi_tenancy().")));
	ereport(ERROR, (errcode(ERRCODE_TENANT_NOT_ALLOWED),
					errmsg("role \"%s\" may not use tenant \"%.*s\"",
						   GetUserNameFromId(known.role, false), NAME_FORMAT(tenant)),
					errhint("An administrator can allow it with eventloom.grant_tenant().")));
}

void
scope_require_allowed(const text *tenant)
{
	refresh_known();
	require_allowed(tenant);
}

bool
scope_allows(const text *tenant)
{
	refresh_known();
	return is_allowed(tenant);
}

const char *
scope_setting(void)
{
	return tenant_setting;
}

text *
scope_range(Oid *grantee)
{
	refresh_known();
	*grantee = InvalidOid;
	if (confinement_setting[0] != '\0' || !known.multi_tenant)
		return cstring_to_text(implied_tenant());
	if (!known.service)
		*grantee = known.role;
	return NULL;
}

bool
scope_is_confined(void)
{
	return confinement_setting[0] != '\0';
}

void
scope_pin(void)
{
	/*
	 * The setting is empty until the first call. Then it is "=" and the scope,
	 * so that it is not empty even if the scope is.
	 */
	if (pin_setting[0] == '\0')
		set_config_option(PIN_SETTING, psprintf("=%s", tenant_setting), PGC_SUSET, PGC_S_SESSION,
						  GUC_ACTION_LOCAL, true, 0, false);
	else if (strcmp(pin_setting + 1, tenant_setting) != 0)
		ereport(ERROR, (errcode(ERRCODE_TENANT_NOT_ALLOWED),
						errmsg("the scope has changed since a captured table was written"),
						errdetail("The table has no tenant column, so its events go to the tenant "
								  "in scope at the commit."),
						errhint("Use a transaction for each tenant, or give capture_table() a "
								"tenant column.")));
}

text *
scope_tenant(const text *requested)
{
	text *tenant;

	refresh_known();
	if (tenant_setting[0] == '\0')
		tenant = cstring_to_text(implied_tenant());
	else
	{
		tenant = cstring_to_text(tenant_setting);
		require_allowed(tenant);
	}

	if (requested != NULL && !name_equals(requested, tenant))
	{
		if (!known.multi_tenant)
			require_allowed(requested);
		ereport(ERROR, (errcode(ERRCODE_TENANT_NOT_ALLOWED),
						errmsg("tenant \"%.*s\" differs from the tenant in scope, \"%.*s\"",
							   NAME_FORMAT(requested), NAME_FORMAT(tenant)),
						errhint("Change the scope with eventloom.set_tenant().")));
	}
	return tenant;
}

text *
scope_tenant_if_any(void)
{
	text *tenant;

	refresh_known();
	tenant = cstring_to_text(tenant_setting[0] != '\0' ? tenant_setting : find_implied_tenant());
	return is_allowed(tenant) ? tenant : NULL;
}

const char *
scope_claimed(void)
{
	if (tenant_setting[0] != '\0')
		return tenant_setting;
	if (confinement_setting[0] != '\0')
		return confinement_setting;
	if (known.role != GetUserId() || known.generation != catalog_generation() + role_changes)
		return "";
	return known.multi_tenant ? known.only_grant : DEFAULT_TENANT;
}

void
scope_set(const text *tenant)
{
	scope_require_allowed(tenant);
	set_config_option(TENANT_SETTING, text_to_cstring(tenant), PGC_USERSET, PGC_S_SESSION,
					  GUC_ACTION_LOCAL, true, 0, false);
}

void
scope_confine(const text *tenant)
{
	char *name = text_to_cstring(tenant);

	set_config_option(CONFINEMENT_SETTING, name, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0,
					  false);
	set_config_option(TENANT_SETTING, name, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0,
					  false);
	pfree(name);
}

void
scope_require_readable(const text *tenant)
{
	TenantState state = tenants_state(tenant);

	/* A single-tenant store that has had no append yet is merely empty. */
	if (state != TENANT_UNKNOWN || scope_is_multi_tenant())
		states_require(tenant, state, ACTION_READ);
}

void
scope_require_writable(const text *tenant)
{
	TenantState state = write_intent_declare(tenant);

	/* The triggers that a deletion fires may still change the tenant's rows. */
	if (trigger_guard_is_deleting(tenant))
		return;
	if (state != TENANT_UNKNOWN || scope_is_multi_tenant() || !name_is(tenant, DEFAULT_TENANT))
		states_require(tenant, state, ACTION_WRITE);
}
