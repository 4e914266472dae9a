/*
 * value_checks.h
 *		Whether bytes are a value that the server can take apart without leaving them.
 *
 * Each takes an aligned value with a four-byte header, whose size is known to be there.
 */
#ifndef EVENTLOOM_VALUE_CHECKS_H
#define EVENTLOOM_VALUE_CHECKS_H

extern bool value_is_jsonb(const void *value);

/* A text[] of one dimension, or none, without NULLs. */
extern bool value_is_labels(const void *value);

#endif
