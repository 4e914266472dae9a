/*
 * name_map.h
 *		A hash table from names to pointers.
 */
#ifndef EVENTLOOM_NAME_MAP_H
#define EVENTLOOM_NAME_MAP_H

typedef struct names_hash NameMap;

/* It lives in the current memory context. */
extern NameMap *name_map_create(int expected);

/* NULL if the name is not there. */
extern void *name_map_get(NameMap *map, const text *name);

/* The name is not copied. */
extern void name_map_put(NameMap *map, const text *name, void *value);

#endif
