/*
 * input.c
 *		Checks on what callers pass, with errors that say where the fault is.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/numeric.h"

#include "base/input.h"
#include "base/name.h"

#define MAX_QUOTED_KEY_BYTES 64

char *
input_describe(const Place *place)
{
	StringInfoData words;

	initStringInfo(&words);
	for (; place != NULL; place = place->within)
	{
		if (place->noun != NULL)
			appendStringInfo(&words, "%s ", place->noun);
		if (place->name != NULL)
			appendStringInfo(&words, "\"%s\"", place->name);
		else
			appendStringInfo(&words, INT64_FORMAT, place->number);
		if (place->within != NULL)
			appendStringInfoString(&words, " of ");
	}
	return words.data;
}

void
input_refuse(int sqlstate, const Place *place, const char *complaint)
{
	ereport(ERROR, (errcode(sqlstate), errmsg("%s %s", input_describe(place), complaint)));
	pg_unreachable();
}

void
input_check_name(size_t length, int limit, const Place *place)
{
	if (length == 0)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, place, "must not be empty");
	if (length > (size_t) limit)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, place,
					 psprintf("is longer than %d bytes", limit));
}

static bool
is_array(const JsonbValue *value)
{
	return value->type == jbvBinary && JsonContainerIsArray(value->val.binary.data);
}

bool
input_is_object(const JsonbValue *value)
{
	return value->type == jbvBinary && JsonContainerIsObject(value->val.binary.data);
}

bool
input_is_unset(const JsonbValue *value)
{
	return value->type == JSON_ABSENT || value->type == jbvNull;
}

void
input_refuse_type(const JsonbValue *value, const char *wanted, const Place *place)
{
	bool encoded_twice = value->type == jbvString && value->val.string.len > 0 &&
						 strchr("[{", value->val.string.val[0]) != NULL;

	ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("%s must be %s, not a JSON %s", input_describe(place), wanted,
						   JsonbTypeName((JsonbValue *) value)),
					encoded_twice ? errhint("The JSON seems to have been encoded twice.") : 0));
}

JsonbValue
input_root(Jsonb *document)
{
	JsonbValue root;

	if (!JsonbExtractScalar(&document->root, &root))
		JsonbToJsonbValue(document, &root);
	return root;
}

void
input_list_begin(JsonList *list, const JsonbValue *value, const Place *place)
{
	JsonbValue ignored;

	if (value->type != jbvBinary)
		input_refuse_type(value, "an array or one object", place);
	list->container = value->val.binary.data;
	list->count = is_array(value) ? (int) JsonContainerSize(list->container) : 1;
	list->next = 0;
	list->iterator = NULL;
	if (is_array(value))
	{
		list->iterator = JsonbIteratorInit(list->container);
		JsonbIteratorNext(&list->iterator, &ignored, true);
	}
}

bool
input_list_next(JsonList *list, JsonbValue *element)
{
	CHECK_FOR_INTERRUPTS();
	if (list->next == list->count)
		return false;
	list->next++;
	if (list->iterator != NULL)
		JsonbIteratorNext(&list->iterator, element, true);
	else
	{
		/* Only the container of an object is ever read, not its length. */
		element->type = jbvBinary;
		element->val.binary.data = list->container;
		element->val.binary.len = 0;
	}
	return true;
}

static void
refuse_key(const JsonbValue *key, const char *const *keys, const Place *place)
{
	StringInfoData allowed;

	initStringInfo(&allowed);
	for (int i = 0; keys[i] != NULL; i++)
		appendStringInfo(&allowed, "%s\"%s\"", i > 0 ? ", " : "", keys[i]);
	ereport(ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("%s has the unknown key \"%.*s\"", input_describe(place),
					pg_mbcliplen(key->val.string.val, key->val.string.len, MAX_QUOTED_KEY_BYTES),
					key->val.string.val),
			 errhint("The keys, in lower case, are %s.", allowed.data)));
}

void
input_object(const JsonbValue *value, const char *const *keys, JsonbValue *values,
			 const Place *place)
{
	JsonbIterator *iterator;
	JsonbValue key;

	if (!input_is_object(value))
		input_refuse_type(value, "an object", place);
	for (int i = 0; keys[i] != NULL; i++)
		values[i].type = JSON_ABSENT;

	iterator = JsonbIteratorInit(value->val.binary.data);
	JsonbIteratorNext(&iterator, &key, true);
	while (JsonbIteratorNext(&iterator, &key, true) == WJB_KEY)
	{
		int i = 0;

		while (keys[i] != NULL && (strlen(keys[i]) != (size_t) key.val.string.len ||
								   memcmp(keys[i], key.val.string.val, key.val.string.len) != 0))
			i++;
		if (keys[i] == NULL)
			refuse_key(&key, keys, place);
		JsonbIteratorNext(&iterator, &values[i], true);
	}
}

text *
input_name(const JsonbValue *value, int limit, const Place *place)
{
	if (value->type == JSON_ABSENT)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, place, "is missing");
	if (value->type != jbvString)
		input_refuse_type(value, "a string", place);
	input_check_name(value->val.string.len, limit, place);
	return cstring_to_text_with_len(value->val.string.val, value->val.string.len);
}

static text **
allocate_labels(int count, int most, const Place *place)
{
	if (count > most)
		input_refuse(ERRCODE_PROGRAM_LIMIT_EXCEEDED, place,
					 psprintf("has more than %d elements", most));
	return palloc(count * sizeof(text *));
}

int
input_labels(const JsonbValue *value, int most, text ***labels, const Place *place)
{
	JsonbValue element;
	JsonList list;
	int count = 0;

	if (input_is_unset(value))
		return 0;
	if (!is_array(value))
		input_refuse_type(value, "an array of strings", place);
	input_list_begin(&list, value, place);
	*labels = allocate_labels(list.count, most, place);
	while (input_list_next(&list, &element))
	{
		text *label =
			input_name(&element, MAX_LABEL_BYTES, NUMBERED_PLACE("element", list.next, place));

		if (!name_in_list(label, *labels, count))
			(*labels)[count++] = label;
	}
	return count;
}

int
input_label_array(Datum array, int most, text ***labels, const Place *place)
{
	ArrayType *elements = DatumGetArrayTypeP(array);
	ArrayIterator iterator = array_create_iterator(elements, 0, NULL);
	Datum element;
	bool null;
	int count = 0;

	*labels = allocate_labels(ArrayGetNItems(ARR_NDIM(elements), ARR_DIMS(elements)), most, place);
	for (int position = 1; array_iterate(iterator, &element, &null); position++)
	{
		const Place *here = NUMBERED_PLACE("element", position, place);
		text *label;

		if (null)
			input_refuse(ERRCODE_NULL_VALUE_NOT_ALLOWED, here, "must not be NULL");
		label = DatumGetTextPP(element);
		input_check_name(VARSIZE_ANY_EXHDR(label), MAX_LABEL_BYTES, here);
		if (!name_in_list(label, *labels, count))
			(*labels)[count++] = label;
	}
	array_free_iterator(iterator);
	return count;
}

static int
compare_numbers(Datum a, Datum b)
{
	return DatumGetInt32(DirectFunctionCall2(numeric_cmp, a, b));
}

int64
input_whole_number(Numeric number, const Place *place)
{
	Datum value = NumericGetDatum(number);

	/* NaN and infinity compare as larger than any number. */
	if (compare_numbers(value, NumericGetDatum(int64_to_numeric(0))) < 0 ||
		compare_numbers(value, NumericGetDatum(int64_to_numeric(PG_INT64_MAX))) > 0 ||
		compare_numbers(value, DirectFunctionCall1(numeric_floor, value)) != 0)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, place,
					 "must be a whole number from 0 to 9223372036854775807");
	return DatumGetInt64(DirectFunctionCall1(numeric_int8, value));
}

int64
input_offset(const JsonbValue *value, const Place *place)
{
	if (value->type == jbvString && value->val.string.len > 0 && value->val.string.len <= 18)
	{
		char *digits = pnstrdup(value->val.string.val, value->val.string.len);

		if (strspn(digits, "0123456789") == strlen(digits))
			return pg_strtoint64(digits);
	}
	if (value->type != jbvNumeric)
		input_refuse_type(value, "a number", place);
	return input_whole_number(value->val.numeric, place);
}
