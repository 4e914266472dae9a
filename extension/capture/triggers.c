/*
 * triggers.c
 *		SQL: the triggers that capture_table creates.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "base/call.h"
#include "capture/capture.h"
#include "capture/options.h"
#include "capture/order.h"
#include "capture/setup.h"
#include "capture/writers.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_capture);
PG_FUNCTION_INFO_V1(eventloom_capture_truncate);
PG_FUNCTION_INFO_V1(eventloom_note_writer);
PG_FUNCTION_INFO_V1(eventloom_pin_scope);

Datum
eventloom_capture(PG_FUNCTION_ARGS)
{
	const TriggerData *trigger = call_trigger(fcinfo);
	char **arguments = trigger->tg_trigger->tgargs;
	HeapTuple old_row = NULL;
	HeapTuple new_row;
	Capture capture;

	if (!TRIGGER_FIRED_AFTER(trigger->tg_event) || !TRIGGER_FIRED_FOR_ROW(trigger->tg_event) ||
		trigger->tg_trigger->tgnargs != CAPTURE_ARGUMENTS)
		ereport(ERROR, (errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
						errmsg("this trigger was not made by eventloom.capture_table()")));
	capture = (Capture){
		trigger->tg_relation,
		trigger->tg_trigger->tgoid,
		arguments[ARGUMENT_PREFIX],
		arguments[ARGUMENT_TENANT_COLUMN],
		OidInputFunctionCall(F_ARRAY_IN, arguments[ARGUMENT_KEY_COLUMNS], TEXTOID, -1),
		OidInputFunctionCall(F_ARRAY_IN, arguments[ARGUMENT_EXCLUDED_COLUMNS], TEXTOID, -1)};

	if (TRIGGER_FIRED_BY_INSERT(trigger->tg_event))
		new_row = trigger->tg_trigtuple;
	else
	{
		old_row = trigger->tg_trigtuple;
		new_row = TRIGGER_FIRED_BY_UPDATE(trigger->tg_event) ? trigger->tg_newtuple : NULL;
	}
	if (trigger->tg_trigger->tgqual != NULL)
		capture.writer = writers_find(old_row, new_row);
	capture_change(&capture, old_row, new_row);
	PG_RETURN_POINTER(NULL);
}

Datum
eventloom_capture_truncate(PG_FUNCTION_ARGS)
{
	Relation table = call_trigger(fcinfo)->tg_relation;

	order_forget();

	/* This trigger stays when the other is dropped by hand. */
	if (setup_is_captured(RelationGetRelid(table)))
		ereport(WARNING, (errmsg("TRUNCATE of the captured table \"%s\" makes no events",
								 RelationGetRelationName(table)),
						  errhint("Use DELETE, or append an event of your own.")));
	PG_RETURN_POINTER(NULL);
}

Datum
eventloom_note_writer(PG_FUNCTION_ARGS)
{
	writers_note(true);
	PG_RETURN_BOOL(true);
}

Datum
eventloom_pin_scope(PG_FUNCTION_ARGS)
{
	scope_pin();
	writers_note(false);
	PG_RETURN_BOOL(true);
}
