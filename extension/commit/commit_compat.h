/*
 * commit_compat.h
 *		A difference between minor releases of PostgreSQL.
 */
#ifndef EVENTLOOM_COMMIT_COMPAT_H
#define EVENTLOOM_COMMIT_COMPAT_H

#include "replication/walsender_private.h"

/* Whether the checkpointer has found synchronous_standby_names empty. */
#ifdef SYNC_STANDBY_DEFINED
#define compat_standbys_dismissed() (WalSndCtl->sync_standbys_status == SYNC_STANDBY_INIT)
#else
#define compat_standbys_dismissed() (!WalSndCtl->sync_standbys_defined)
#endif

#endif
