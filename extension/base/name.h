/*
 * name.h
 *		Names: tenants, streams, types, tags and append ids.
 *
 * A name is opaque, non-empty text that is compared byte by byte. The text
 * values given to these functions are detoasted, and may have a short header.
 */
#ifndef EVENTLOOM_NAME_H
#define EVENTLOOM_NAME_H

#include "common/hashfn.h"

#include "base/compat.h"

/* Longest names, in bytes. */
#define MAX_TENANT_BYTES 128
#define MAX_STREAM_BYTES 512
#define MAX_LABEL_BYTES 256 /* a type, a tag or an append id */

/* Arguments for a "%.*s" conversion. */
#define NAME_FORMAT(name) (int) VARSIZE_ANY_EXHDR(name), VARDATA_ANY(name)

static inline bool
name_equals_bytes(const text *name, const char *bytes, size_t length)
{
	return VARSIZE_ANY_EXHDR(name) == length && memcmp(VARDATA_ANY(name), bytes, length) == 0;
}

static inline bool
name_is(const text *name, const char *string)
{
	return name_equals_bytes(name, string, strlen(string));
}

static inline bool
name_equals(const text *a, const text *b)
{
	return name_equals_bytes(a, VARDATA_ANY(b), VARSIZE_ANY_EXHDR(b));
}

static inline bool
name_starts_with(const text *name, const text *prefix)
{
	return VARSIZE_ANY_EXHDR(name) >= VARSIZE_ANY_EXHDR(prefix) &&
		   memcmp(VARDATA_ANY(name), VARDATA_ANY(prefix), VARSIZE_ANY_EXHDR(prefix)) == 0;
}

/* The order of the "C" collation. */
static inline int
name_compare(const text *a, const text *b)
{
	int length_a = (int) VARSIZE_ANY_EXHDR(a);
	int length_b = (int) VARSIZE_ANY_EXHDR(b);
	int order = memcmp(VARDATA_ANY(a), VARDATA_ANY(b), Min(length_a, length_b));

	return order != 0 ? order : length_a - length_b;
}

static inline bool
name_in_list(const text *name, text *const *list, int count)
{
	for (int i = 0; i < count; i++)
		if (name_equals(name, list[i]))
			return true;
	return false;
}

static inline uint32
name_hash(const text *name)
{
	return hash_bytes((const unsigned char *) VARDATA_ANY(name), (int) VARSIZE_ANY_EXHDR(name));
}

static inline text *
name_copy(const text *name)
{
	return memcpy(palloc(VARSIZE_ANY(name)), name, VARSIZE_ANY(name));
}

#endif
