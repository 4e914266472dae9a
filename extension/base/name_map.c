/*
 * name_map.c
 *		A hash table from names to pointers.
 */
#include "postgres.h"

#include "base/name.h"
#include "base/name_map.h"

typedef struct Slot
{
	const text *name;
	void *value;
	uint32 hash;
	char status;
} Slot;

#define SH_PREFIX names
#define SH_ELEMENT_TYPE Slot
#define SH_KEY_TYPE const text *
#define SH_KEY name
#define SH_HASH_KEY(table, key) name_hash(key)
#define SH_EQUAL(table, a, b) name_equals(a, b)
#define SH_STORE_HASH
#define SH_GET_HASH(table, slot) (slot)->hash
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

NameMap *
name_map_create(int expected)
{
	return names_create(CurrentMemoryContext, expected, NULL);
}

void *
name_map_get(NameMap *map, const text *name)
{
	Slot *slot = names_lookup(map, name);

	return slot != NULL ? slot->value : NULL;
}

void
name_map_put(NameMap *map, const text *name, void *value)
{
	bool found;

	names_insert(map, name, &found)->value = value;
}
