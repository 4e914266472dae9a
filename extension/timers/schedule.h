/*
 * schedule.h
 *		Scheduling and cancelling timers.
 */
#ifndef EVENTLOOM_SCHEDULE_H
#define EVENTLOOM_SCHEDULE_H

/* While it is set, neither does anything: a handler is going over events whose timers were made. */
extern bool schedule_is_frozen;

#endif
