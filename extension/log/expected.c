/*
 * expected.c
 *		What a writer expects of a stream: an exact version, or one of three words.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "parser/scansup.h"

#include "log/expected.h"

#define MAX_QUOTED_BYTES 40
#define USAGE "Use 'no_stream', 'stream_exists', 'any' or the stream's version."

/* The first spelling of each is the one that is printed. */
static const struct
{
	const char *word;
	ExpectedVersion value;
} words[] = {
	{"any", EXPECT_ANY},
	{"no_stream", EXPECT_NO_STREAM},
	{"stream_exists", EXPECT_STREAM_EXISTS},
	{"nostream", EXPECT_NO_STREAM},
	{"streamexists", EXPECT_STREAM_EXISTS},
};

ExpectedVersion
expected_parse(const char *string, size_t length)
{
	char *trimmed;
	char *end;
	int64 version;

	for (; length > 0 && scanner_isspace(string[0]); length--)
		string++;
	while (length > 0 && scanner_isspace(string[length - 1]))
		length--;
	for (size_t i = 0; i < lengthof(words); i++)
		if (length == strlen(words[i].word) && pg_strncasecmp(string, words[i].word, length) == 0)
			return words[i].value;

	trimmed = pnstrdup(string, length);
	errno = 0;
	version = strtoi64(trimmed, &end, 10);
	if (length == 0 || end != trimmed + length || errno != 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
						errmsg("invalid expected version: \"%.*s\"",
							   pg_mbcliplen(trimmed, (int) length, MAX_QUOTED_BYTES), trimmed),
						errhint(USAGE)));
	pfree(trimmed);
	return expected_exactly(version);
}

ExpectedVersion
expected_exactly(int64 version)
{
	/* Other stores give -1 and -2 meanings that differ from one to the next. */
	if (version < 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("an expected version must not be negative"), errhint(USAGE)));
	return version;
}

char *
expected_format(ExpectedVersion expected)
{
	for (size_t i = 0; i < lengthof(words); i++)
		if (words[i].value == expected)
			return pstrdup(words[i].word);
	return psprintf(INT64_FORMAT, expected);
}

bool
expected_matches(ExpectedVersion expected, int64 version)
{
	switch (expected)
	{
		case EXPECT_ANY:
			return true;
		case EXPECT_STREAM_EXISTS:
			return version > 0;
		case EXPECT_NO_STREAM:
			return version == 0;
		default:
			return version == expected;
	}
}
