/*
 * metadata.c
 *		The metadata that set_metadata gives to every event of a transaction.
 *
 * It is kept in a setting, so that it ends with the transaction and follows savepoints.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"

#include "base/call.h"
#include "log/metadata.h"
#include "tenancy/scope.h"

PG_FUNCTION_INFO_V1(eventloom_set_metadata);

#define MAX_METADATA_BYTES (64 * 1024)

#define TRACE_SETTING "eventloom.trace"

static char *setting;
static char *trace_setting;

void
metadata_init(void)
{
	DefineCustomStringVariable(METADATA_SETTING, "What eventloom.set_metadata() has set.", NULL,
							   &setting, "", PGC_SUSET, INTERNAL_SETTING, NULL, NULL, NULL);
	DefineCustomStringVariable(TRACE_SETTING, "The keys that a traced handler's events get.", NULL,
							   &trace_setting, "", PGC_SUSET, INTERNAL_SETTING, NULL, NULL, NULL);
}

const char *
metadata_current(void)
{
	return setting;
}

void
metadata_set(const char *metadata)
{
	if (strcmp(metadata, setting) != 0)
		set_config_option(METADATA_SETTING, metadata, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_LOCAL,
						  true, 0, false);
}

static Datum
parse(const char *string)
{
	return DirectFunctionCall1(jsonb_in, CStringGetDatum(string[0] != '\0' ? string : "{}"));
}

/* Of two equal keys, the second's stays. */
static char *
merge(const char *first, const char *second)
{
	return DatumGetCString(DirectFunctionCall1(
		jsonb_out, DirectFunctionCall2(jsonb_concat, parse(first), parse(second))));
}

void
metadata_trace(const Event *cause)
{
	JsonbValue correlation;
	StringInfoData keys;

	initStringInfo(&keys);
	appendStringInfo(
		&keys, "{\"causation_id\": \"%s\"",
		DatumGetCString(DirectFunctionCall1(uuid_out, UUIDPGetDatum(&cause->event_id))));
	if (getKeyJsonValueFromContainer(&DatumGetJsonbP(cause->metadata)->root, "correlation_id",
									 strlen("correlation_id"), &correlation) != NULL)
	{
		appendStringInfoString(&keys, ", \"correlation_id\": ");
		(void) JsonbToCString(&keys, &JsonbValueToJsonb(&correlation)->root, 0);
	}
	appendStringInfoChar(&keys, '}');
	set_config_option(TRACE_SETTING, keys.data, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0,
					  false);
	metadata_set(setting[0] != '\0' ? merge(setting, keys.data) : keys.data);
}

static void
require_object(Jsonb *metadata, const Place *place)
{
	if (!JB_ROOT_IS_OBJECT(metadata))
	{
		JsonbValue root = input_root(metadata);

		input_refuse_type(&root, "an object", place);
	}
}

void
metadata_apply(AppendCommand *command, const char *metadata)
{
	Jsonb *shared;

	if (metadata[0] == '\0')
		return;

	/* A superuser can put any text into the setting. */
	shared = DatumGetJsonbP(parse(metadata));
	require_object(shared, &(Place){"setting", METADATA_SETTING});
	if ((Size) command->event_count * VARSIZE(shared) > MAX_APPEND_BYTES)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("the transaction's metadata adds more than 64 MiB to this append"),
						errhint("Append fewer events at a time, or set less metadata.")));

	/* Of two equal keys, the second operand's stays. An empty operand costs no copy. */
	for (int i = 0; i < command->event_count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		command->events[i].metadata =
			DirectFunctionCall2(jsonb_concat, JsonbPGetDatum(shared), command->events[i].metadata);
	}
}

static char *
checked_text(Jsonb *metadata)
{
	char *string = NULL;

	require_object(metadata, ARGUMENT_PLACE("metadata"));
	if (VARSIZE(metadata) <= MAX_METADATA_BYTES)
		string = JsonbToCString(NULL, &metadata->root, (int) VARSIZE(metadata));
	if (string == NULL || strlen(string) > MAX_METADATA_BYTES)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, ARGUMENT_PLACE("metadata"),
					 "is larger than 64 KiB");
	return JB_ROOT_COUNT(metadata) > 0 ? string : "";
}

/* set_metadata(metadata) */
Datum
eventloom_set_metadata(PG_FUNCTION_ARGS)
{
	Jsonb *metadata = DatumGetJsonbP(event_empty_object());
	char *string;

	if (call_has(fcinfo, 0))
	{
		Jsonb *given = call_document(fcinfo, 0, "metadata");
		JsonbValue root = input_root(given);

		if (!input_is_unset(&root))
			metadata = given;
	}
	string = checked_text(metadata);
	metadata_set(trace_setting[0] != '\0' ? merge(trace_setting, string) : string);
	PG_RETURN_JSONB_P(metadata);
}
