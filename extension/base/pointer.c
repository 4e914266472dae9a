/*
 * pointer.c
 *		JSON Pointers (RFC 6901) into an event's data and metadata.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/pointer.h"

#define MAX_POINTER_BYTES 1024

typedef struct Blanking
{
	JsonPointer *pointer;
	JsonbParseState *result;
	bool changed;
} Blanking;

static void
require(bool holds, const Place *place, const char *complaint)
{
	if (!holds)
		input_refuse(ERRCODE_INVALID_PARAMETER_VALUE, place, complaint);
}

JsonPointer *
pointer_parse(const char *string, const Place *place)
{
	JsonPointer *pointer = palloc0(sizeof(JsonPointer));
	char *end = palloc(strlen(string) + 1);
	const char *part;

	input_check_name(strlen(string), MAX_POINTER_BYTES, place);
	require(string[0] == '/', place, "must be a JSON Pointer, such as /data/email");
	for (const char *next = string; *next != '\0'; next++)
		if (*next == '/')
		{
			*end++ = '\0';
			pointer->tokens = lappend(pointer->tokens, end);
		}
		else if (*next == '~')
		{
			next++;
			require(*next == '0' || *next == '1', place,
					"has a \"~\" without 0 or 1: write ~0 for \"~\", and ~1 for \"/\"");
			*end++ = *next == '0' ? '~' : '/';
		}
		else
			*end++ = *next;
	*end = '\0';

	part = linitial(pointer->tokens);
	pointer->string = pstrdup(string);
	pointer->into_metadata = strcmp(part, "metadata") == 0;
	pointer->tokens = list_delete_first(pointer->tokens);
	require(pointer->into_metadata || strcmp(part, "data") == 0, place,
			"must begin with /data or /metadata");
	require(!pointer->into_metadata || pointer->tokens != NIL, place,
			"must name a key of the metadata, which has to stay an object");
	return pointer;
}

static bool
names_element(const char *token, int index)
{
	char digits[16];

	snprintf(digits, sizeof(digits), "%d", index);
	return strcmp(token, "*") == 0 || strcmp(token, digits) == 0;
}

/* Copies an object or an array, which the pointer's token of this depth looks into. */
static JsonbValue *
copy_container(Blanking *blanking, JsonbContainer *container, int depth)
{
	const char *token = list_nth(blanking->pointer->tokens, depth);
	bool is_last = depth + 1 == list_length(blanking->pointer->tokens);
	JsonbIterator *iterator = JsonbIteratorInit(container);
	JsonbValue *copy = NULL;
	JsonbIteratorToken step;
	JsonbValue value;
	bool is_named = false;
	int index = 0;

	check_stack_depth();
	while ((step = JsonbIteratorNext(&iterator, &value, true)) != WJB_DONE)
	{
		bool is_value = step == WJB_VALUE || step == WJB_ELEM;

		CHECK_FOR_INTERRUPTS();
		if (step == WJB_KEY)
			is_named = (size_t) value.val.string.len == strlen(token) &&
					   memcmp(value.val.string.val, token, strlen(token)) == 0;
		else if (step == WJB_ELEM)
			is_named = names_element(token, index++);

		if (is_value && is_named && is_last)
		{
			blanking->pointer->was_found = true;
			blanking->changed |= value.type != jbvNull;
			value.type = jbvNull;
		}
		if (is_value && is_named && value.type == jbvBinary)
			(void) copy_container(blanking, value.val.binary.data, depth + 1);
		else
			copy = pushJsonbValue(&blanking->result, step,
								  is_value || step == WJB_KEY ? &value : NULL);
	}
	return copy;
}

static Jsonb *
blank(Jsonb *document, JsonPointer *pointer)
{
	Blanking blanking = {pointer};
	JsonbValue root = input_root(document);
	JsonbValue *copy;

	if (pointer->tokens == NIL)
	{
		pointer->was_found = true;
		return root.type == jbvNull ? document : JsonbValueToJsonb(&(JsonbValue){jbvNull});
	}
	if (JB_ROOT_IS_SCALAR(document))
		return document;
	copy = copy_container(&blanking, &document->root, 0);
	return blanking.changed ? JsonbValueToJsonb(copy) : document;
}

Jsonb *
pointer_blank(Jsonb *document, List *pointers, bool is_metadata)
{
	ListCell *cell;

	foreach(cell, pointers)
		if (((JsonPointer *) lfirst(cell))->into_metadata == is_metadata)
			document = blank(document, lfirst(cell));
	return document;
}
