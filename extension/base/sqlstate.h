/*
 * sqlstate.h
 *		The SQLSTATEs of class LM. Programs depend on them: never renumber one.
 */
#ifndef EVENTLOOM_SQLSTATE_H
#define EVENTLOOM_SQLSTATE_H

#define ERRCODE_WRONG_EXPECTED_VERSION MAKE_SQLSTATE('L', 'M', '0', '0', '1')
#define ERRCODE_APPEND_ID_REUSED MAKE_SQLSTATE('L', 'M', '0', '0', '2')
#define ERRCODE_NO_TENANT_IN_SCOPE MAKE_SQLSTATE('L', 'M', '0', '0', '3')
#define ERRCODE_TENANT_NOT_ALLOWED MAKE_SQLSTATE('L', 'M', '0', '0', '4')
#define ERRCODE_TENANT_NOT_ACTIVE MAKE_SQLSTATE('L', 'M', '0', '0', '5')
#define ERRCODE_STREAM_CLOSED MAKE_SQLSTATE('L', 'M', '0', '0', '6')
#define ERRCODE_APPEND_CONDITION_FAILED MAKE_SQLSTATE('L', 'M', '0', '0', '7')
#define ERRCODE_CHECKPOINT_REFUSED MAKE_SQLSTATE('L', 'M', '0', '0', '8')
#define ERRCODE_GATE_REFUSED MAKE_SQLSTATE('L', 'M', '0', '0', '9')
#define ERRCODE_EVENT_REFUSED MAKE_SQLSTATE('L', 'M', '0', '1', '0')
#define ERRCODE_LOG_REWOUND MAKE_SQLSTATE('L', 'M', '0', '1', '1')

#endif
