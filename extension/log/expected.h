/*
 * expected.h
 *		What a writer expects of a stream: an exact version, or one of three words.
 */
#ifndef EVENTLOOM_EXPECTED_H
#define EVENTLOOM_EXPECTED_H

/* Users can store values of this type: never renumber the words. */
typedef int64 ExpectedVersion;

#define EXPECT_ANY (-1)
#define EXPECT_STREAM_EXISTS (-2)
#define EXPECT_NO_STREAM (-3)

extern ExpectedVersion expected_parse(const char *string, size_t length);
extern ExpectedVersion expected_exactly(int64 version);
extern char *expected_format(ExpectedVersion expected);
extern bool expected_matches(ExpectedVersion expected, int64 version);

#endif
