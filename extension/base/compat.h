/*
 * compat.h
 *		Every difference between the supported PostgreSQL versions, 15 to 18.
 *
 * No other file tests PG_VERSION_NUM.
 */
#ifndef EVENTLOOM_COMPAT_H
#define EVENTLOOM_COMPAT_H

#if PG_VERSION_NUM < 150001
#error "eventloom needs PostgreSQL 15.1 or later"
#endif

#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#define compat_insert_index_tuples(target, slot, estate) \
	ExecInsertIndexTuples(target, slot, estate, false, false, NULL, NIL, false)
#define compat_can_set_role member_can_set_role
#define compat_function_aclcheck(function, role, mode) \
	object_aclcheck(ProcedureRelationId, function, role, mode)
#else
#define compat_insert_index_tuples(target, slot, estate) \
	ExecInsertIndexTuples(target, slot, estate, false, false, NULL, NIL)
#define compat_can_set_role is_member_of_role
#define compat_function_aclcheck(function, role, mode) pg_proc_aclcheck(function, role, mode)
#endif

#if PG_VERSION_NUM >= 170000
#define compat_bt_search(index, search, leaf) _bt_search(index, NULL, search, leaf, BT_READ)
#elif PG_VERSION_NUM >= 160000
#define compat_bt_search(index, search, leaf) _bt_search(index, NULL, search, leaf, BT_READ, NULL)
#else
#define compat_bt_search(index, search, leaf) _bt_search(index, search, leaf, BT_READ, NULL)
#endif

#if PG_VERSION_NUM < 170000
#define TransamVariables ShmemVariableCache
#endif

#if PG_VERSION_NUM >= 180000
#define compat_index_beginscan(table, index, snapshot, key_count) \
	index_beginscan(table, index, snapshot, NULL, key_count, 0)
#else
#define compat_index_beginscan(table, index, snapshot, key_count) \
	index_beginscan(table, index, snapshot, key_count, 0)
#endif

/*
 * Whether the checkpointer has found synchronous_standby_names empty. The field
 * changed in minor releases, so this needs replication/walsender_private.h first.
 */
#ifdef SYNC_STANDBY_DEFINED
#define compat_standbys_dismissed() (WalSndCtl->sync_standbys_status == SYNC_STANDBY_INIT)
#else
#define compat_standbys_dismissed() (!WalSndCtl->sync_standbys_defined)
#endif

#endif
