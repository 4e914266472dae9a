-- New objects and privileges: protect.

GRANT EXECUTE ON FUNCTION eventloom._as_bigint, eventloom._current_tenant_bigint TO PUBLIC;
