/*
 * setup.h
 *		Puts the triggers of a capture on a table, and takes them off.
 */
#ifndef EVENTLOOM_SETUP_H
#define EVENTLOOM_SETUP_H

#define CAPTURE_TRIGGER "eventloom_capture"
#define TRUNCATE_TRIGGER "eventloom_capture_truncate"

/* True for the partitions of a captured table too. The table need not be locked, or exist. */
extern bool setup_is_captured(Oid table);

/* Raises 55006 if dropping the table's capture trigger would lose this transaction's events. */
extern void setup_require_none_pending(Oid table);

/* Gives the table and its partitions the trigger that warns of TRUNCATE, where they lack it. */
extern void setup_watch_truncation(Oid table);

/* Takes that trigger off them. */
extern void setup_unwatch_truncation(Oid table);

#endif
