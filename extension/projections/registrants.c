/*
 * registrants.c
 *		SQL: the refusal of DROP OWNED for a role that handlers or upcasters run as.
 */
#include "postgres.h"

#include "commands/event_trigger.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"
#include "utils/acl.h"

#include "base/name.h"
#include "definitions/definitions.h"
#include "projections/projections.h"

PG_FUNCTION_INFO_V1(eventloom_keep_registrants);

static void
refuse_if_registrant(Oid role, ProjectionMode mode)
{
	ListCell *cell;

	foreach(cell, projections_list(mode))
	{
		const Projection *projection = lfirst(cell);

		if (projection->owner == role)
			ereport(
				ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("projection \"%.*s\" version %d runs with the rights of role \"%s\"",
						NAME_FORMAT(projection->name), projection->version,
						GetUserNameFromId(role, false)),
				 errhint("Have another role call eventloom.adopt_projection(), give "
						 "eventloom.alter_projection() another run_as, or drop the projection.")));
	}
}

static void
refuse_if_upcaster(Oid role)
{
	ListCell *cell;

	foreach(cell, definitions_with_functions())
	{
		const Definition *upcaster = lfirst(cell);

		if (upcaster->owner == role)
			ereport(ERROR,
					(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
					 errmsg("the upcaster of type \"%.*s\" runs with the rights of role \"%s\"",
							NAME_FORMAT(upcaster->name), GetUserNameFromId(role, false)),
					 errhint("Have another role call eventloom.create_upcaster(), or drop it.")));
	}
}

/* _keep_registrants(): an event trigger. SQL could not see which roles the command names. */
Datum
eventloom_keep_registrants(PG_FUNCTION_ARGS)
{
	Node *command =
		CALLED_AS_EVENT_TRIGGER(fcinfo) ? ((EventTriggerData *) fcinfo->context)->parsetree : NULL;
	ListCell *cell;

	if (command == NULL || !IsA(command, DropOwnedStmt))
		ereport(ERROR, (errcode(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED),
						errmsg("this function is an event trigger for DROP OWNED")));

	foreach(cell, ((DropOwnedStmt *) command)->roles)
	{
		Oid role = get_rolespec_oid(lfirst(cell), false);

		/* Otherwise the server refuses, and names no projection. */
		if (!has_privs_of_role(GetUserId(), role))
			continue;
		for (ProjectionMode mode = 0; mode < PROJECTION_MODE_COUNT; mode++)
			refuse_if_registrant(role, mode);
		refuse_if_upcaster(role);
	}
	PG_RETURN_VOID();
}
