-- The changes to the tables that eventloom_router 0.1.0 created.

SELECT eventloom._lock_for_update('eventloom_router');
