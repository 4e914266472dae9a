/*
 * left_rows.h
 *		Tells a copy of a tenant's protected rows from rows that a move left behind.
 */
#ifndef EVENTLOOM_LEFT_ROWS_H
#define EVENTLOOM_LEFT_ROWS_H

/* Whether the moved tenant's last move from or to this database took its protected rows along. */
extern bool left_rows_travel(const text *tenant);

#endif
