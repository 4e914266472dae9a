/*
 * rules.c
 *		Holds new events to the definitions of their types.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/jsonpath.h"
#include "utils/memutils.h"

#include "base/name.h"
#include "base/sqlstate.h"
#include "definitions/rules.h"

PG_FUNCTION_INFO_V1(eventloom_is_predicate);

static void
name_rule(void *definition)
{
	errcontext("the rule of event type \"%.*s\"", NAME_FORMAT(((Definition *) definition)->name));
}

/* As (data @@ rule) IS TRUE. */
static bool
holds(const Definition *definition, Datum data)
{
	ErrorContextCallback context = {error_context_stack, name_rule, (void *) definition};
	static MemoryContext scratch;
	LOCAL_FCINFO(arguments, 2);
	MemoryContext caller;
	Datum result;

	if (scratch == NULL)
		scratch = AllocSetContextCreate(TopMemoryContext, "eventloom rule", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(scratch);
	InitFunctionCallInfoData(*arguments, NULL, 2, InvalidOid, NULL, NULL);
	arguments->args[0] = (NullableDatum){data};
	arguments->args[1] = (NullableDatum){definition->rule};
	error_context_stack = &context;
	result = jsonb_path_match_opr(arguments);
	error_context_stack = context.previous;
	MemoryContextSwitchTo(caller);
	MemoryContextReset(scratch);
	return !arguments->isnull && DatumGetBool(result);
}

Breach
rules_check(const Event *events, int count, bool captured)
{
	for (int i = 0; i < count; i++)
	{
		const Definition *definition = definitions_find(events[i].type);

		CHECK_FOR_INTERRUPTS();
		if (definition != NULL && definition->is_defined)
		{
			if (definition->rule != (Datum) 0 && !holds(definition, events[i].data))
				return (Breach){i + 1, definition->name, definition->rule};
		}
		else if (definitions_are_required() && !captured && !event_is_mark(&events[i]))
			return (Breach){i + 1, events[i].type};
	}
	return (Breach){0};
}

void
rules_enforce(Breach breach)
{
	if (breach.position == 0)
		return;
	if (breach.rule == (Datum) 0)
		ereport(ERROR, (errcode(ERRCODE_EVENT_REFUSED),
						errmsg("event %d has the type \"%.*s\", which is not defined",
							   breach.position, NAME_FORMAT(breach.type)),
						errhint("Correct the type, or have an administrator call "
								"eventloom.define_event_type().")));
	ereport(ERROR, (errcode(ERRCODE_EVENT_REFUSED),
					errmsg("event %d breaks the rule of its type \"%.*s\": %s", breach.position,
						   NAME_FORMAT(breach.type),
						   DatumGetCString(DirectFunctionCall1(jsonpath_out, breach.rule)))));
}

/* _is_predicate(rule) */
Datum
eventloom_is_predicate(PG_FUNCTION_ARGS)
{
	JsonPathItem root;

	jspInit(&root, PG_GETARG_JSONPATH_P(0));
	switch (root.type)
	{
		case jpiBool:
		case jpiAnd:
		case jpiOr:
		case jpiNot:
		case jpiIsUnknown:
		case jpiEqual:
		case jpiNotEqual:
		case jpiLess:
		case jpiGreater:
		case jpiLessOrEqual:
		case jpiGreaterOrEqual:
		case jpiExists:
		case jpiStartsWith:
		case jpiLikeRegex:
			PG_RETURN_BOOL(!jspHasNext(&root));
		default:
			PG_RETURN_BOOL(false);
	}
}
