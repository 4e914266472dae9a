/*
 * input.h
 *		Checks on what callers pass, with errors that say where the fault is.
 *
 * Messages quote keys and positions, never values.
 */
#ifndef EVENTLOOM_INPUT_H
#define EVENTLOOM_INPUT_H

#include "utils/jsonb.h"

#define MAX_TAGS 64
#define MAX_APPEND_BYTES ((Size) 64 * 1024 * 1024)

/*
 * A place in the input, as a chain from the inside out. It reads as, say:
 * "type" of event 3 of argument "events". It is put into words only on error.
 */
typedef struct Place
{
	const char *noun; /* "argument", "event"... or NULL for a key */
	const char *name; /* if NULL, the number tells which */
	int64 number;
	const struct Place *within;
} Place;

#define ARGUMENT_PLACE(name) (&(Place){"argument", name, 0, NULL})
#define KEY_PLACE(name, within) (&(Place){NULL, name, 0, within})
#define NUMBERED_PLACE(noun, number, within) (&(Place){noun, NULL, number, within})

extern char *input_describe(const Place *place);

/* Raises an error that reads "<place> <complaint>". */
extern void input_refuse(int sqlstate, const Place *place, const char *complaint)
	__attribute__((noreturn));

/* Raises 22023 for a value that is not what is `wanted`, such as "an object". */
extern void input_refuse_type(const JsonbValue *value, const char *wanted, const Place *place);

/* Refuses a name that is empty or longer than `limit` bytes. */
extern void input_check_name(size_t length, int limit, const Place *place);

/* Walks an array, or yields once a lone object that stands for an array of one. */
typedef struct JsonList
{
	int count;
	int next;
	JsonbContainer *container;
	JsonbIterator *iterator; /* NULL for a lone object */
} JsonList;

extern JsonbValue input_root(Jsonb *document);
extern void input_list_begin(JsonList *list, const JsonbValue *value, const Place *place);
extern bool input_list_next(JsonList *list, JsonbValue *element);

/*
 * Takes an object apart: values[i] is the value of keys[i], or of type
 * JSON_ABSENT. `keys` ends with NULL; any other key is an error.
 */
#define JSON_ABSENT jbvDatetime /* a type that stored jsonb never has */
extern void input_object(const JsonbValue *value, const char *const *keys, JsonbValue *values,
						 const Place *place);

/* Absent, or null, which is how many serializers write an unset field. */
extern bool input_is_unset(const JsonbValue *value);
extern bool input_is_object(const JsonbValue *value);

/* A required string that is a valid name. */
extern text *input_name(const JsonbValue *value, int limit, const Place *place);

/* An optional array of types or tags, without repeats. Returns how many. */
extern int input_labels(const JsonbValue *value, int most, text ***labels, const Place *place);

/* The same from a text[]. */
extern int input_label_array(Datum array, int most, text ***labels, const Place *place);

/* A whole, non-negative number that fits a bigint. */
extern int64 input_whole_number(Numeric number, const Place *place);

/* The same in JSON: a number or, as drivers without 64-bit integers send it, a string of digits. */
extern int64 input_offset(const JsonbValue *value, const Place *place);

#endif
