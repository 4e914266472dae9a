/*
 * event_id.h
 *		Event ids: UUID version 7 (RFC 9562).
 */
#ifndef EVENTLOOM_EVENT_ID_H
#define EVENTLOOM_EVENT_ID_H

#include "datatype/timestamp.h"
#include "utils/uuid.h"

extern void event_id_generate(pg_uuid_t *id, TimestampTz time);

#endif
