/*
 * foreign_keys.h
 *		Has ALTER TABLE check foreign keys for all tenants.
 */
#ifndef EVENTLOOM_FOREIGN_KEYS_H
#define EVENTLOOM_FOREIGN_KEYS_H

/* Whether a running ALTER TABLE has queried a table through the tenant's policy. */
extern bool foreign_keys_check_is_filtered(void);

/* Whether the executor is starting the query of a foreign key's check or action. */
extern bool foreign_keys_is_query(int executor_flags);

#endif
