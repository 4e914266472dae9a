/*
 * author.c
 *		Who asked for an event that is stored later, and with which settings.
 *
 * Storing it can run triggers. Those must not get the role that commits, nor the
 * rights of a SECURITY DEFINER function with the search_path of its caller.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "miscadmin.h"
#include "utils/guc.h"

#include "log/author.h"
#include "log/metadata.h"
#include "tenancy/scope.h"

static const char *const setting_names[] = {
	[AUTHOR_SCOPE] = TENANT_SETTING,
	[AUTHOR_SEARCH_PATH] = "search_path",
	[AUTHOR_METADATA] = METADATA_SETTING,
};

Author
author_current(void)
{
	return (Author){GetUserId(),
					{[AUTHOR_SCOPE] = scope_setting(),
					 [AUTHOR_SEARCH_PATH] = namespace_search_path,
					 [AUTHOR_METADATA] = metadata_current()}};
}

Author
author_copy(const Author *author)
{
	Author copy = *author;

	for (int i = 0; i < AUTHOR_SETTINGS; i++)
		copy.settings[i] = pstrdup(author->settings[i]);
	return copy;
}

bool
author_equals(const Author *a, const Author *b)
{
	for (int i = 0; i < AUTHOR_SETTINGS; i++)
		if (strcmp(a->settings[i], b->settings[i]) != 0)
			return false;
	return a->role == b->role;
}

RunAs
author_begin(const Author *author)
{
	Author now = author_current();
	RunAs previous;

	GetUserIdAndSecContext(&previous.caller, &previous.context);
	SetUserIdAndSecContext(author->role, previous.context | SECURITY_LOCAL_USERID_CHANGE);
	previous.setting_level = NewGUCNestLevel();
	for (int i = 0; i < AUTHOR_SETTINGS; i++)
		if (strcmp(now.settings[i], author->settings[i]) != 0)
			set_config_option(setting_names[i], author->settings[i], PGC_SUSET, PGC_S_SESSION,
							  GUC_ACTION_SAVE, true, 0, false);
	return previous;
}
