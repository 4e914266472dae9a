/*
 * consumer_roles.c
 *		Who may consume a projection that has a run_as, directly or through a router.
 *
 * A router connects as a role of its own, and names its caller's roles in a setting.
 * Anyone can set that, so it gives rights only to a role that a superuser has granted
 * SET on it. For any other role it can only take them away.
 *
 * The names are in hexadecimal, each between commas: they may hold any character, and
 * belong to no one database's encoding.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_auth_members.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/catcache.h"
#include "utils/guc.h"
#include "utils/syscache.h"

#include "projections/consumer_roles.h"

/* Of a superuser. */
#define EVERY_ROLE "*"

static char *
list_entry(const char *name)
{
	char hex[2 * NAMEDATALEN];

	hex[hex_encode(name, strlen(name), hex)] = '\0';
	return psprintf(",%s,", hex);
}

text *
consumer_roles_of_caller(void)
{
	List *roles = list_make1_oid(GetUserId());
	StringInfoData entries;

	if (superuser())
		return cstring_to_text(EVERY_ROLE);
	initStringInfo(&entries);
	for (int i = 0; i < list_length(roles); i++)
	{
		Oid role = list_nth_oid(roles, i);
		char *name = GetUserNameFromId(role, true);
		CatCList *memberships;

		if (name == NULL || !has_privs_of_role(GetUserId(), role))
			continue;
		appendStringInfoString(&entries, list_entry(name));
		memberships = SearchSysCacheList1(AUTHMEMMEMROLE, ObjectIdGetDatum(role));
		for (int m = 0; m < memberships->n_members; m++)
			roles = list_append_unique_oid(
				roles, ((Form_pg_auth_members) GETSTRUCT(&memberships->members[m]->tuple))->roleid);
		ReleaseSysCacheList(memberships);
	}

	/* Never empty, which would stand for a direct call. */
	appendStringInfoChar(&entries, ',');
	return cstring_to_text(entries.data);
}

static void
refuse(const Projection *projection, bool router_lacks_grant)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
		 errmsg("only members of role \"%s\" may consume projection \"%.*s\" version %d",
				GetUserNameFromId(projection->owner, false), NAME_FORMAT(projection->name),
				projection->version),
		 router_lacks_grant
			 ? errhint(
				   "The server of the tenant's database does not let the router speak for its callers. "
				   "A superuser there can GRANT SET ON PARAMETER %s to the router's role.",
				   CALLER_ROLES_SETTING)
			 : 0));
}

void
consumer_roles_require(const Projection *projection)
{
	const char *routed;
	bool is_routed;

	if (!OidIsValid(projection->owner))
		return;
	routed = GetConfigOption(CALLER_ROLES_SETTING, true, false);
	is_routed = routed != NULL && routed[0] != '\0';
	if (is_routed && strcmp(routed, EVERY_ROLE) != 0 &&
		strstr(routed, list_entry(GetUserNameFromId(projection->owner, false))) == NULL)
		refuse(projection, false);
	if (!has_privs_of_role(GetUserId(), projection->owner) &&
		!(is_routed &&
		  pg_parameter_aclcheck(CALLER_ROLES_SETTING, GetUserId(), ACL_SET) == ACLCHECK_OK))
		refuse(projection, is_routed);
}
