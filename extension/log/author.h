/*
 * author.h
 *		Who asked for an event that is stored later, and with which settings.
 */
#ifndef EVENTLOOM_AUTHOR_H
#define EVENTLOOM_AUTHOR_H

#include "tenancy/run_as.h"

typedef enum AuthorSetting
{
	AUTHOR_SCOPE,
	AUTHOR_SEARCH_PATH,
	AUTHOR_METADATA,
	AUTHOR_SETTINGS
} AuthorSetting;

typedef struct Author
{
	Oid role;
	const char *settings[AUTHOR_SETTINGS];
} Author;

/* Its strings are the session's own, and valid until a setting changes. */
extern Author author_current(void);

extern Author author_copy(const Author *author);
extern bool author_equals(const Author *a, const Author *b);

/* Takes on the author's role and settings, until run_as_end. */
extern RunAs author_begin(const Author *author);

#endif
