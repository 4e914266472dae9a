/*
 * attempts.c
 *		The settings for work that fails, and what is kept of its error.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/guc.h"

#include "base/attempts.h"

int attempts_allowed = 5;
int attempts_first_delay = 200;

void
attempts_init(void)
{
	DefineCustomIntVariable("eventloom.projection_attempts",
							"How often an event is tried before it is parked, or its projection "
							"pauses.",
							NULL, &attempts_allowed, 5, 1, 100, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("eventloom.projection_retry_delay",
							"The wait after the first failure on an event.",
							"It doubles with each attempt, up to an hour.", &attempts_first_delay,
							200, 1, 3600 * 1000, PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);
}

text *
attempts_sqlstate(const ErrorData *error)
{
	return cstring_to_text(unpack_sql_state(error->sqlerrcode));
}

text *
attempts_error_text(const ErrorData *error)
{
	const char *message = error->message != NULL ? error->message : "";

	return cstring_to_text(error->detail != NULL ? psprintf("%s\n%s", message, error->detail)
												 : message);
}
